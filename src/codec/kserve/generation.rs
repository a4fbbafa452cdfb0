//! Generation in the Open Inference Protocol: `generate`, `generate_stream`, and `infer` with a
//! BYTES input.

use berth_core::{
    bail,
    error::Result,
    generation::{Completion, Delta, Options, Prompt},
    tensor::Named,
};
use serde_json::json;

use super::strings::Strings;
use crate::{
    Fields, Heading, Json,
    generation::{
        Decoded, Prompts, Reply,
        defaults::{self, Defaults},
        finish_reason, options, token_json,
    },
};

pub const INPUT: &str = "text_input";
pub const OUTPUT: &str = "text_output";

fn read_options(fields: &mut Fields, defaults: &Defaults) -> Result<Options> {
    fields.open("parameters")?;
    fields.open("sampling_parameters")?;
    defaults::apply(fields, defaults);
    // Triton's clients send it; here the route decides.
    fields.flag("stream")?;
    let mut options = options::read(fields)?;
    options.dialect_defaults.max_tokens = Some(20);
    options.dialect_defaults.sample = Some(options::shapes_sampling(&options.asked));
    Ok(options)
}

/// The caller's id goes to `note_id` as soon as it is known.
pub fn generate(
    body: &[u8],
    is_streamed: bool,
    defaults: &Defaults,
    note_id: impl FnOnce(String),
) -> Result<Decoded> {
    let mut fields = Fields::parse(body)?;
    if let Some(id) = fields.take("id")? {
        note_id(id);
    }
    let prompts = vec![Prompt::Text(fields.required(INPUT)?)];
    let mut options = read_options(&mut fields, defaults)?;
    if options.n > 1 {
        bail!("generate gives one answer; for n of them, use infer");
    }
    let has_details = fields.flag("details")?;
    options.logprobs = has_details.then_some(0);
    let reply = Box::new(Generated { has_details });
    Ok((Prompts { is_streamed, ..Prompts::new(prompts, options, fields)? }, reply))
}

struct Generated {
    has_details: bool,
}

impl Reply for Generated {
    fn whole<'a>(&'a self, heading: &Heading, completions: &'a [Completion]) -> Json<'a> {
        let mut reply = Json::from(heading.envelope());
        for completion in completions {
            if self.has_details {
                let details = Json::object("finish_reason", json!(finish_reason(completion)));
                let logprobs = Json::list(completion.tokens.iter().map(token_json));
                reply = reply.with("details", details.with("logprobs", logprobs));
            }
            reply = reply.with(OUTPUT, json!(completion.text));
        }
        reply
    }

    fn piece<'a>(
        &'a self,
        heading: &Heading,
        _: usize,
        completion: &'a Completion,
        Delta { text, .. }: Delta,
    ) -> Option<Json<'a>> {
        if text.is_empty() && !self.has_details && completion.finish.is_none() {
            return None;
        }
        let mut event = heading.envelope();
        event[OUTPUT] = text.into();
        if let Some(last) = completion.tokens.last() {
            event["details"] =
                json!({"finish_reason": finish_reason(completion), "token": token_json(last)});
        }
        Some(event.into())
    }
}

/// Also returns the shape of the output.
pub fn infer(
    mut inputs: Vec<Strings>,
    mut fields: Fields,
    defaults: &Defaults,
) -> Result<(Prompts, Vec<usize>)> {
    // Clients of Triton's vLLM backend send them as an input.
    for input in inputs.extract_if(.., |input| input.name == "sampling_parameters") {
        input.texts()?.into_iter().try_for_each(|json| fields.add(json.into()))?;
    }
    let Ok::<[_; 1], _>([input]) = inputs.try_into() else {
        bail!("this model takes one BYTES input, {INPUT}");
    };
    let prompts = input.texts()?.into_iter().map(Prompt::Text).collect();
    let options = read_options(&mut fields, defaults)?;
    let mut shape = input.shape;
    shape.extend((options.n > 1).then_some(options.n));
    Ok((Prompts::new(prompts, options, fields)?, shape))
}

pub fn outputs(shape: Vec<usize>, completions: Vec<Completion>) -> Vec<Named> {
    let elements = completions.into_iter().map(|completion| completion.text.into()).collect();
    vec![Strings { name: OUTPUT.into(), shape, elements }.into()]
}

/// What one token adds to a stream.
pub fn piece(delta: Delta) -> Vec<Named> {
    vec![Strings::flat_output(OUTPUT, vec![delta.text.into()])]
}

/// KServe v1, whose instances are prompts.
pub fn predict(body: &[u8], defaults: &Defaults) -> Result<Decoded> {
    let mut fields = Fields::parse(body)?;
    let texts: Vec<String> = [fields.list("instances")?, fields.list("inputs")?].concat();
    if texts.is_empty() {
        bail!("instances is missing or empty");
    }
    let options = read_options(&mut fields, defaults)?;
    let reply = Box::new(Predicted { n: options.n });
    Ok((Prompts::new(texts.into_iter().map(Prompt::Text).collect(), options, fields)?, reply))
}

struct Predicted {
    n: usize,
}

impl Reply for Predicted {
    fn whole<'a>(&'a self, _: &Heading, completions: &'a [Completion]) -> Json<'a> {
        let texts = |all: &'a [Completion]| Json::list(all.iter().map(|one| json!(one.text)));
        let nested = || Json::list(completions.chunks(self.n).map(texts));
        Json::object("predictions", if self.n == 1 { texts(completions) } else { nested() })
    }
}

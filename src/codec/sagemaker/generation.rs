//! `{"inputs", "parameters"}` on `/invocations`, answered as DJL's LMI, TGI or the Hugging Face
//! container would. A body with `messages` or `prompt` is OpenAI's.

use berth_core::{
    bad_input, bail,
    error::Result,
    format::InvocationsFormat::{self, HuggingFace, Lmi, Tgi},
    generation::{Completion, Options, Prompt, Token},
};
use serde_json::{Value, json};

use crate::{
    Fields, Heading,
    generation::{
        Decoded, Prompts, Reply, finish_reason,
        options::{self, MAX_TOP_LOGPROBS},
        token_json,
    },
    openai::generation as openai,
};

pub fn decode(body: Value, format: InvocationsFormat) -> Result<Decoded> {
    let mut fields = Fields::of(if body.is_object() { body } else { json!({"inputs": body}) })?;
    if fields.has("messages") {
        return openai::chat(fields);
    }
    if fields.has("prompt") && !fields.has("inputs") {
        return openai::completion(fields);
    }
    let Some(inputs) = fields.take("inputs")? else {
        bail!("the body needs inputs, messages or prompt");
    };
    fields.open("parameters")?;
    let (prompts, is_list) = read_inputs(inputs, &mut fields)?;
    let mut options = options::read(&mut fields)?;
    apply_defaults(&mut options, format);
    let is_streamed = fields.flag("stream")?;
    options.scores_prompt = fields.flag("decoder_input_details")?;
    let top_logprobs = fields.count(&["top_n_tokens", "logprobs"], 0, MAX_TOP_LOGPROBS)?;
    let has_details = fields.flag("details")?
        || options.scores_prompt
        || top_logprobs.is_some_and(|count| count > 0);
    options.logprobs = (has_details || is_streamed).then(|| top_logprobs.unwrap_or(0));
    let repeats_prompt = fields.take("return_full_text")?.unwrap_or(format == HuggingFace);
    let reply = Box::new(Answers {
        format,
        prompts: prompts.clone(),
        is_list,
        n: options.n,
        has_details,
        repeats_prompt,
    });
    let model = fields.take("model")?;
    Ok((Prompts { model, is_streamed, ..Prompts::new(prompts, options, fields)? }, reply))
}

fn read_inputs(inputs: Value, fields: &mut Fields) -> Result<(Vec<Prompt>, bool)> {
    let is_chat = |items: &[Value]| items.first().is_some_and(Value::is_object);
    let mut one = |input: Value| match input {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(messages) if is_chat(&messages) => {
            options::read_chat(messages, fields).map(Prompt::Chat)
        }
        _ => Err(bad_input!("inputs is a string, or a list of strings")),
    };
    match inputs {
        Value::Array(items) if items.is_empty() => Err(bad_input!("inputs is empty")),
        Value::Array(items) if !is_chat(&items) => {
            Ok((items.into_iter().map(one).collect::<Result<_>>()?, true))
        }
        input => Ok((vec![one(input)?], false)),
    }
}

fn apply_defaults(options: &mut Options, format: InvocationsFormat) {
    let is_shaped = options::shapes_sampling(&options.asked);
    let defaults = &mut options.dialect_defaults;
    match format {
        HuggingFace => {
            options.uses_checkpoint_defaults = true;
            defaults.max_tokens = Some(20);
            defaults.top_k = Some(50);
        }
        Tgi => {
            defaults.max_tokens = Some(100);
            // Its clients send `do_sample: false` beside a temperature, and it samples.
            let is_neutral = options.asked.temperature == Some(1.0)
                && options.asked.top_p.is_none()
                && options.asked.top_k.is_none();
            options.asked.sample =
                Some(options.asked.sample == Some(true) || (is_shaped && !is_neutral));
        }
        _ => {
            defaults.max_tokens = Some(30);
            defaults.sample = Some(is_shaped);
        }
    }
}

struct Answers {
    format: InvocationsFormat,
    prompts: Vec<Prompt>,
    is_list: bool,
    n: usize,
    has_details: bool,
    repeats_prompt: bool,
}

impl Answers {
    fn generated_text(&self, index: usize, completion: &Completion) -> Value {
        match &self.prompts[index / self.n] {
            Prompt::Text(prompt) if self.repeats_prompt => {
                [prompt, &completion.text[..]].concat().into()
            }
            Prompt::Chat(chat) if self.repeats_prompt => {
                let answer = json!({"role": "assistant", "content": completion.text});
                chat.messages.iter().cloned().chain([answer]).collect()
            }
            _ => completion.text[..].into(),
        }
    }

    fn token(&self, token: &Token) -> Value {
        let mut entry = token_json(token);
        // LMI's two modes spell it differently.
        if self.format == Lmi {
            entry["log_prob"] = json!(token.logprob);
        }
        entry
    }

    fn tokens(&self, tokens: &[Token]) -> Value {
        tokens.iter().map(|token| self.token(token)).collect()
    }

    fn details(&self, index: usize, completion: &Completion) -> Value {
        let mut details = json!({
            "finish_reason": finish_reason(completion),
            "generated_tokens": completion.generated_tokens,
            "input_length": completion.prompt_tokens,
            "seed": completion.seed,
            "prefill": self.tokens(&completion.scored_prompt),
        });
        if let (Lmi, Prompt::Text(prompt)) = (self.format, &self.prompts[index / self.n]) {
            details["inputs"] = prompt[..].into();
        }
        details
    }

    fn answer(&self, index: usize, completion: &Completion) -> Value {
        let mut answer = json!({"generated_text": self.generated_text(index, completion)});
        if self.has_details {
            answer["details"] = self.details(index, completion);
            answer["details"]["tokens"] = self.tokens(&completion.tokens);
            if completion.tokens.iter().any(|token| !token.top_logprobs.is_empty()) {
                let top = completion.tokens.iter().map(|token| self.tokens(&token.top_logprobs));
                answer["details"]["top_tokens"] = top.collect();
            }
        }
        answer
    }
}

impl Reply for Answers {
    fn whole(&self, _: &Heading, completions: Vec<Completion>) -> Value {
        let mut answers: Vec<Value> =
            completions.iter().enumerate().map(|(index, one)| self.answer(index, one)).collect();
        let is_nested = self.is_list && (self.format == HuggingFace || self.n > 1);
        if is_nested {
            answers.chunks(self.n).map(Value::from).collect()
        } else if self.format == Lmi && !self.is_list && self.n == 1 {
            answers.remove(0)
        } else {
            answers.into()
        }
    }

    fn piece(
        &self,
        _: &Heading,
        index: usize,
        completion: &Completion,
        text: String,
    ) -> Vec<Value> {
        let Some(token) = completion.tokens.last() else { return Vec::new() };
        // Clients join these texts, so each is what was safe to send, and not the token's own.
        let mut line = json!({"token": self.token(token)});
        line["token"]["text"] = text.into();
        if self.format != Lmi {
            line["index"] = completion.generated_tokens.into();
            line["generated_text"] = Value::Null;
            line["details"] = Value::Null;
        }
        if !token.top_logprobs.is_empty() {
            line["top_tokens"] = self.tokens(&token.top_logprobs);
        }
        if self.prompts.len() * self.n > 1 {
            line["sequence"] = index.into();
        }
        if completion.finish.is_some() {
            line["generated_text"] = self.generated_text(index, completion);
            if self.has_details {
                line["details"] = self.details(index, completion);
            }
        }
        vec![line]
    }
}

//! `{"inputs", "parameters"}` on `/invocations`, answered as DJL's LMI, TGI or the Hugging Face
//! container would. A body with `messages` or `prompt` is OpenAI's.

use berth_core::{
    bad_input, bail,
    error::Result,
    format::InvocationsFormat::{self, HuggingFace, Lmi, Tgi},
    generation::{Chat, Completion, Delta, Options, Prompt, Token},
    task::Task,
    words::close_spaces,
};
use serde_json::{Value, json};

use crate::{
    Fields, Heading, Json,
    generation::{
        Decoded, Prompts, Reply,
        defaults::{self, Defaults},
        finish_reason,
        messages::{read_messages, read_template_fields},
        options::{self, MAX_TOP_LOGPROBS},
        token_json,
    },
    openai::generation as openai,
};

pub fn decode(
    body: Value,
    format: InvocationsFormat,
    task: Task,
    defaults: &Defaults,
) -> Result<Decoded> {
    let mut fields = Fields::of(if body.is_object() { body } else { json!({"inputs": body}) })?;
    defaults::apply(&mut fields, defaults);
    if fields.has("messages") {
        return openai::chat(fields);
    }
    if fields.has("prompt") && !fields.has("inputs") {
        return openai::completion(fields);
    }
    of_inputs(fields, format, task, format == Lmi)
}

/// `is_bare` says that a sole answer is not put in a list.
pub(crate) fn of_inputs(
    mut fields: Fields,
    format: InvocationsFormat,
    task: Task,
    is_bare: bool,
) -> Result<Decoded> {
    let Some(inputs) = fields.take("inputs")? else {
        bail!("the body needs inputs, messages or prompt");
    };
    fields.open("parameters")?;
    let (prompts, is_list) = read_inputs(inputs, &mut fields, format)?;
    let mut options = options::read(&mut fields)?;
    apply_defaults(&mut options, format);
    let is_streamed = fields.flag("stream")?;
    options.scores_prompt = fields.flag("decoder_input_details")?;
    let top_logprobs = fields.count(&["top_n_tokens", "logprobs"], 0, MAX_TOP_LOGPROBS)?;
    let has_details = fields.flag("details")?
        || options.scores_prompt
        || top_logprobs.is_some_and(|count| count > 0);
    options.logprobs = (has_details || is_streamed).then(|| top_logprobs.unwrap_or(0));
    let repeats_prompt =
        fields.take("return_full_text")?.unwrap_or(format == HuggingFace && !task.rewrites());
    let pipeline = Some(task).filter(|task| format == HuggingFace && task.rewrites());
    let closes_spaces = pipeline.is_some() && fields.flag("clean_up_tokenization_spaces")?;
    let reply = Box::new(Answers {
        format,
        prompts: prompts.clone(),
        is_list,
        is_bare,
        n: options.n,
        has_details,
        repeats_prompt,
        pipeline,
        closes_spaces,
    });
    let model = fields.take("model")?;
    Ok((Prompts { model, is_streamed, ..Prompts::new(prompts, options, fields)? }, reply))
}

fn read_inputs(
    inputs: Value,
    fields: &mut Fields,
    format: InvocationsFormat,
) -> Result<(Vec<Prompt>, bool)> {
    let is_chat = |items: &[Value]| items.first().is_some_and(Value::is_object);
    let is_told =
        ["continue_final_message", "add_generation_prompt"].iter().any(|key| fields.has(key));
    let mut template = None;
    let mut one = |input: Value| match input {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(messages) if is_chat(&messages) => {
            let (messages, images) = read_messages(messages)?;
            let shared: &Chat = match &template {
                Some(shared) => shared,
                None => template.insert(read_template_fields(fields)?),
            };
            // The pipeline goes on with an assistant's message.
            let is_begun = messages.last().is_some_and(|last| last["role"] == "assistant");
            let continues = shared.continues || (format == HuggingFace && !is_told && is_begun);
            Ok(Prompt::Chat(Chat { messages, images, continues, ..shared.clone() }))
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
            options.is_as_transformers = true;
            // The pipeline leaves these in the text.
            options.stop.retain(|stop| !options.stop_strings.contains(stop));
            if options.min_tokens.is_some() {
                options.rules.min_total = Some(0);
            }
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
    is_bare: bool,
    n: usize,
    has_details: bool,
    repeats_prompt: bool,
    /// The task whose pipeline it answers as, for a model that rewrites text.
    pipeline: Option<Task>,
    closes_spaces: bool,
}

impl Answers {
    fn generated_text(&self, index: usize, completion: &Completion) -> Value {
        match &self.prompts[index / self.n] {
            Prompt::Text(prompt) if self.repeats_prompt => {
                [prompt, &completion.text[..]].concat().into()
            }
            Prompt::Chat(chat) if self.repeats_prompt && chat.continues => {
                let mut messages = chat.messages.clone();
                let content = messages.last_mut().map(|last| &mut last["content"]);
                if let Some(Value::String(begun)) = content {
                    *begun += &completion.text;
                }
                messages.into()
            }
            Prompt::Chat(chat) if self.repeats_prompt => {
                let answer = json!({"role": "assistant", "content": completion.text});
                chat.messages.iter().cloned().chain([answer]).collect()
            }
            _ if self.closes_spaces => close_spaces(completion.text.clone()).into(),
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

    fn tokens<'a>(&'a self, tokens: &'a [Token]) -> Json<'a> {
        Json::list(tokens.iter().map(|token| self.token(token)))
    }

    fn details<'a>(&'a self, index: usize, completion: &'a Completion) -> Json<'a> {
        let counts = json!({
            "finish_reason": finish_reason(completion),
            "generated_tokens": completion.generated_tokens,
            "input_length": completion.prompt_tokens,
            "seed": completion.seed,
        });
        let details = Json::from(counts).with("prefill", self.tokens(&completion.scored_prompt));
        match (self.format, &self.prompts[index / self.n]) {
            (Lmi, Prompt::Text(prompt)) => details.with("inputs", json!(prompt)),
            _ => details,
        }
    }

    fn answer<'a>(&'a self, index: usize, completion: &'a Completion) -> Json<'a> {
        let key = match self.pipeline {
            Some(Task::Summarization) => "summary_text",
            Some(Task::Translation) => "translation_text",
            _ => "generated_text",
        };
        let answer = Json::object(key, self.generated_text(index, completion));
        if !self.has_details {
            return answer;
        }
        let tokens = &completion.tokens;
        let mut details = self.details(index, completion).with("tokens", self.tokens(tokens));
        if tokens.iter().any(|token| !token.top_logprobs.is_empty()) {
            let top = tokens.iter().map(|token| self.tokens(&token.top_logprobs));
            details = details.with("top_tokens", Json::list(top));
        }
        answer.with("details", details)
    }
}

impl Reply for Answers {
    fn whole<'a>(&'a self, _: &Heading, completions: &'a [Completion]) -> Json<'a> {
        let answer = move |index: usize| self.answer(index, &completions[index]);
        let all = 0..completions.len();
        let is_nested =
            self.is_list && ((self.format == HuggingFace && self.pipeline.is_none()) || self.n > 1);
        if is_nested {
            let of_prompt = move |first| Json::list((first..first + self.n).map(answer));
            Json::list(all.step_by(self.n).map(of_prompt))
        } else if self.is_bare && !self.is_list && self.n == 1 {
            answer(0)
        } else {
            Json::list(all.map(answer))
        }
    }

    fn piece<'a>(
        &'a self,
        _: &Heading,
        index: usize,
        completion: &'a Completion,
        Delta { text, .. }: Delta,
    ) -> Option<Json<'a>> {
        let token = completion.tokens.last()?;
        // Clients join these texts, so each is what was safe to send, and not the token's own.
        let mut described = self.token(token);
        described["text"] = text.into();
        let mut line = Json::object("token", described);
        let is_last = completion.finish.is_some();
        let has_every_field = self.format != Lmi;
        if has_every_field {
            line = line.with("index", json!(completion.generated_tokens));
        }
        if is_last || has_every_field {
            let whole = is_last.then(|| self.generated_text(index, completion));
            line = line.with("generated_text", whole.unwrap_or_default());
        }
        if is_last && self.has_details {
            line = line.with("details", self.details(index, completion));
        } else if has_every_field {
            line = line.with("details", Value::Null);
        }
        if !token.top_logprobs.is_empty() {
            line = line.with("top_tokens", self.tokens(&token.top_logprobs));
        }
        if self.prompts.len() * self.n > 1 {
            line = line.with("sequence", json!(index));
        }
        Some(line)
    }
}

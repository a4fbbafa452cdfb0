//! OpenAI's completions and chat completions.

use berth_core::{
    bad_input,
    error::Result,
    generation::{Completion, Delta, Finish, Options, Prompt, Token},
    guidance::{Call, Part},
};
use serde_json::{Map, Value, json};

use crate::{
    Fields, Heading, Json,
    generation::{
        Decoded, Reply, chat,
        options::{self, MAX_TOP_LOGPROBS},
        tools::CallIds,
    },
};

/// What stands for minus infinity, which JSON lacks.
const LEAST_LOGPROB: f32 = -9999.0;

struct Answers {
    is_chat: bool,
    n: usize,
    /// The prompts, if each answer starts with its own.
    echoed: Vec<Prompt>,
    only_echoes: bool,
    has_logprobs: bool,
    spells_ids: bool,
    streams_usage: bool,
    call_ids: CallIds,
}

pub fn completion(mut fields: Fields) -> Result<Decoded> {
    fields.open("parameters")?;
    let prompts = read_prompts(fields.required("prompt")?)?;
    let echoes = fields.flag("echo")?;
    let only_echoes = echoes && fields.take_if("max_tokens", 0);
    let mut options = options::read(&mut fields)?;
    options.only_echoes = only_echoes;
    options.dialect_defaults.max_tokens = Some(16);
    if only_echoes {
        options.asked.max_tokens = Some(1);
    }
    options.logprobs = fields.count(&["logprobs"], 0, MAX_TOP_LOGPROBS)?;
    let echoed = if echoes { prompts.clone() } else { Vec::new() };
    options.scores_prompt = !echoed.is_empty() && options.logprobs.is_some();
    exchange(fields, prompts, options, echoed)
}

pub fn chat(mut fields: Fields) -> Result<Decoded> {
    fields.open("parameters")?;
    let (prompt, mut options) = chat::read(&mut fields)?;
    let top_logprobs = fields.count(&["top_logprobs"], 0, MAX_TOP_LOGPROBS)?;
    options.logprobs = if fields.flag("logprobs")? {
        top_logprobs.or(Some(0))
    } else {
        top_logprobs.filter(|&count| count > 0)
    };
    exchange(fields, vec![prompt], options, Vec::new())
}

fn exchange(
    mut fields: Fields,
    prompts: Vec<Prompt>,
    options: Options,
    echoed: Vec<Prompt>,
) -> Result<Decoded> {
    fields.open("stream_options")?;
    let reply = Box::new(Answers {
        is_chat: matches!(prompts[..], [Prompt::Chat(_)]),
        n: options.n,
        echoed,
        only_echoes: options.only_echoes,
        has_logprobs: options.logprobs.is_some(),
        spells_ids: fields.flag("return_tokens_as_token_ids")?,
        streams_usage: fields.flag("include_usage")?,
        call_ids: CallIds::random(),
    });
    Ok((chat::finish(fields, prompts, options)?, reply))
}

fn read_prompts(prompt: Value) -> Result<Vec<Prompt>> {
    let one = |prompt: Value| match prompt {
        Value::String(text) => Some(Prompt::Text(text)),
        ids => serde_json::from_value(ids).ok().map(Prompt::Tokens),
    };
    let prompts = match prompt {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => {
            items.into_iter().map(one).collect()
        }
        prompt => one(prompt).map(|prompt| vec![prompt]),
    };
    prompts
        .ok_or_else(|| bad_input!("prompt is a string, a list of token ids, or a list of either"))
}

impl Answers {
    fn envelope(&self, heading: &Heading, is_chunk: bool) -> Value {
        let (prefix, object) = match (self.is_chat, is_chunk) {
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (false, _) => ("cmpl", "text_completion"),
        };
        let Heading { id, model, created, .. } = heading;
        json!({"id": format!("{prefix}-{id}"), "object": object, "created": created, "model": model})
    }

    fn usage(&self, completions: &[Completion]) -> Value {
        let firsts = || completions.iter().step_by(self.n);
        let prompt: usize = firsts().map(|first| first.prompt_tokens).sum();
        let cached: usize = firsts().map(|first| first.cached_tokens).sum();
        let answers = completions.iter().filter(|_| !self.only_echoes);
        let generated: usize = answers.map(|completion| completion.generated_tokens).sum();
        let mut usage = json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        });
        if let reasoning @ 1.. = completions.iter().map(|own| own.reasoning_tokens).sum::<usize>() {
            usage["completion_tokens_details"] = json!({"reasoning_tokens": reasoning});
        }
        usage
    }

    /// Adds the reasoning and the calls among `parts`, which are the last of the completion's.
    fn with_parts(
        &self,
        mut message: Value,
        index: usize,
        completion: &Completion,
        parts: &[Part],
        is_chunk: bool,
    ) -> Value {
        let reasoning: String = parts.iter().filter_map(Part::reasoning).collect();
        if !reasoning.is_empty() {
            // vLLM has had both names.
            message["reasoning"] = reasoning[..].into();
            message["reasoning_content"] = reasoning.into();
        }
        let calls = Vec::from_iter(parts.iter().filter_map(Part::call));
        if !calls.is_empty() {
            let numbers = completion.calls().count() - calls.len()..;
            let describe = |(number, call): (usize, &Call)| {
                let function = json!({"name": call.name, "arguments": call.arguments});
                let mut call = json!({"id": self.call_ids.of(index, number), "type": "function", "function": function});
                if is_chunk {
                    call["index"] = number.into();
                }
                call
            };
            message["tool_calls"] = numbers.zip(calls).map(describe).collect();
        }
        if message["content"] == "" && parts.iter().any(|part| part.text().is_none()) {
            message["content"] = Value::Null;
        }
        message
    }

    fn echo<'a>(&'a self, index: usize, completion: &'a Completion) -> &'a str {
        match self.echoed.get(index / self.n) {
            Some(Prompt::Text(text)) => text,
            Some(_) => &completion.decoded_prompt,
            None => "",
        }
    }

    /// It describes the scored prompt and every token, or else only the latest.
    fn choice<'a>(
        &'a self,
        index: usize,
        completion: &'a Completion,
        (key, content): (&'static str, Value),
        is_whole: bool,
    ) -> Json<'a> {
        let reason = |finish| match finish {
            Finish::Length => "length",
            _ if completion.calls().next().is_some() => "tool_calls",
            _ => "stop",
        };
        let Completion { scored_prompt, tokens, .. } = completion;
        let known = scored_prompt.len() + tokens.len();
        let first = if is_whole { 0 } else { known.saturating_sub(1) };
        let tokens = scored_prompt.iter().chain(tokens).skip(first);
        let logprobs = match (self.has_logprobs, self.is_chat) {
            (false, _) => Value::Null.into(),
            (true, true) => Json::object(
                "content",
                Json::list(tokens.map(|token| self.chat_token(token, true))),
            ),
            (true, false) => {
                let described: usize = tokens.clone().map(Token::characters_begun).sum();
                self.completion_tokens(tokens, completion.characters - described)
            }
        };
        Json::object("index", json!(index))
            .with(key, content)
            .with("logprobs", logprobs)
            .with("finish_reason", json!(completion.finish.map(reason)))
    }

    fn spelling(&self, token: &Token) -> String {
        match str::from_utf8(&token.bytes) {
            _ if self.spells_ids => format!("token_id:{}", token.id),
            Ok(text) => text.to_owned(),
            Err(_) => format!("bytes:{}", token.bytes.escape_ascii()),
        }
    }

    fn chat_token(&self, token: &Token, with_top_logprobs: bool) -> Value {
        let mut entry =
            json!({"token": self.spelling(token), "logprob": logprob(token), "bytes": token.bytes});
        if with_top_logprobs {
            let top = token.top_logprobs.iter().map(|candidate| self.chat_token(candidate, false));
            entry["top_logprobs"] = top.collect();
        }
        entry
    }

    fn completion_tokens<'a>(
        &'a self,
        tokens: impl Iterator<Item = &'a Token> + Clone + 'a,
        mut offset: usize,
    ) -> Json<'a> {
        let top_logprobs = |token: &Token| {
            let mut by_text = Map::new();
            for candidate in token.top_logprobs.iter().chain([token]) {
                by_text.entry(self.spelling(candidate)).or_insert(json!(logprob(candidate)));
            }
            token.logprob.map_or(Value::Null, |_| by_text.into())
        };
        let advance = move |token: &Token| {
            let next = offset + token.characters_begun();
            json!(std::mem::replace(&mut offset, next))
        };
        Json::object("tokens", Json::list(tokens.clone().map(|token| json!(self.spelling(token)))))
            .with("token_logprobs", Json::list(tokens.clone().map(|token| json!(logprob(token)))))
            .with("top_logprobs", Json::list(tokens.clone().map(top_logprobs)))
            .with("text_offset", Json::list(tokens.map(advance)))
    }
}

fn logprob(token: &Token) -> Option<f32> {
    token.logprob.map(|logprob| logprob.max(LEAST_LOGPROB))
}

impl Reply for Answers {
    fn whole<'a>(&'a self, heading: &Heading, completions: &'a [Completion]) -> Json<'a> {
        let choices = completions.iter().enumerate().map(|(index, completion)| {
            let content = if self.is_chat {
                let message = json!({"role": "assistant", "content": completion.text});
                ("message", self.with_parts(message, index, completion, &completion.parts, false))
            } else {
                ("text", [self.echo(index, completion), &completion.text].concat().into())
            };
            self.choice(index, completion, content, true)
        });
        Json::from(self.envelope(heading, false))
            .with("choices", Json::list(choices))
            .with("usage", self.usage(completions))
    }

    fn piece<'a>(
        &'a self,
        heading: &Heading,
        index: usize,
        completion: &'a Completion,
        Delta { text, parts }: Delta,
    ) -> Option<Json<'a>> {
        let is_first = completion.generated_tokens == 1;
        if parts.is_empty() && !is_first && !self.has_logprobs && completion.finish.is_none() {
            return None;
        }
        let delta = |message| ("delta", self.with_parts(message, index, completion, &parts, true));
        let content = match (self.is_chat, is_first) {
            (true, true) => delta(json!({"role": "assistant", "content": text})),
            (true, false) => delta(json!({"content": text})),
            (false, true) => ("text", [self.echo(index, completion), &text].concat().into()),
            (false, false) => ("text", text.into()),
        };
        let choices = Json::list([self.choice(index, completion, content, is_first)].into_iter());
        Some(Json::from(self.envelope(heading, true)).with("choices", choices))
    }

    fn last_piece(&self, heading: &Heading, completions: &[Completion]) -> Option<Value> {
        let mut chunk = self.streams_usage.then(|| self.envelope(heading, true))?;
        chunk["choices"] = json!([]);
        chunk["usage"] = self.usage(completions);
        Some(chunk)
    }

    fn says_done(&self) -> bool {
        true
    }
}

//! What the dialects' requests to generate text have in common.

pub mod options;
mod unused;

use std::sync::Arc;

use berth_core::{
    bail,
    error::Result,
    generation::{Completion, Finish, Options, Prompt, Token},
};
use serde_json::{Value, json};

use crate::{Fields, Group, Heading, Json, adapters};

/// Prompts times `n`.
const MAX_ANSWERS: usize = 4096;
const MAX_SIZE: usize = 128 << 20;

/// A body's prompts, and the way to answer it.
pub type Decoded = (Prompts, Box<dyn Reply>);

pub struct Prompts {
    /// The name in the body's `model`.
    pub model: Option<String>,
    /// Their completions, in order, make the reply.
    pub groups: Vec<Group<Prompt>>,
    pub options: Arc<Options>,
    pub is_streamed: bool,
}

impl Prompts {
    /// Takes the choice of adapters from `fields`, which must then hold nothing that matters.
    pub(crate) fn new(
        prompts: Vec<Prompt>,
        mut options: Options,
        mut fields: Fields,
    ) -> Result<Self> {
        if prompts.len() * options.n > MAX_ANSWERS {
            bail!("a request has at most {MAX_ANSWERS} answers: its prompts times n");
        }
        if size_of_prompts(&prompts, &options) > MAX_SIZE {
            bail!("a request's prompts, times n, have at most {MAX_SIZE} bytes");
        }
        let groups = adapters::group(prompts, &mut fields)?;
        unused::take(&mut fields, &mut options)?;
        fields.finish()?;
        Ok(Self { model: None, groups, options: Arc::new(options), is_streamed: false })
    }
}

/// About the bytes of the prompts, once for each answer.
pub fn size_of_prompts(prompts: &[Prompt], options: &Options) -> usize {
    fn of_json(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(of_json).sum::<usize>() + items.len(),
            Value::Object(fields) => {
                fields.iter().map(|(key, item)| key.len() + of_json(item)).sum()
            }
            _ => 8,
        }
    }
    // The chats of a request share their variables.
    let variables = prompts.iter().find_map(|prompt| match prompt {
        Prompt::Chat(chat) => Some(chat.variables.values().map(of_json).sum::<usize>()),
        _ => None,
    });
    let size = |prompt: &Prompt| match prompt {
        Prompt::Text(text) => text.len() + 16,
        Prompt::Tokens(ids) => 4 * ids.len() + 16,
        Prompt::Chat(chat) => {
            chat.messages.iter().map(of_json).sum::<usize>() + variables.unwrap_or(0) + 512
        }
    };
    prompts.iter().map(size).sum::<usize>() * options.n
}

pub trait Reply: Send {
    fn whole<'a>(&'a self, heading: &Heading, completions: &'a [Completion]) -> Json<'a>;

    /// The event for the latest token of one completion, which brought `text`.
    fn piece<'a>(
        &'a self,
        _: &Heading,
        _index: usize,
        _: &'a Completion,
        _text: String,
    ) -> Option<Json<'a>> {
        None
    }

    fn last_piece(&self, _: &Heading, _: &[Completion]) -> Option<Value> {
        None
    }

    /// Whether server-sent events end with `[DONE]`.
    fn says_done(&self) -> bool {
        false
    }
}

/// As LMI, TGI and KServe name it.
pub(crate) fn finish_reason(completion: &Completion) -> Option<&'static str> {
    completion.finish.map(|finish| match finish {
        Finish::Length => "length",
        Finish::EndToken => "eos_token",
        Finish::Stop => "stop_sequence",
    })
}

/// As TGI and KServe describe it.
pub(crate) fn token_json(token: &Token) -> Value {
    json!({"id": token.id, "text": token.text(), "logprob": token.logprob, "special": token.is_special})
}

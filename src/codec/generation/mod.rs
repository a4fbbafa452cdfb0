//! What the dialects' requests to generate text have in common.

pub mod options;

use std::sync::Arc;

use berth_core::{
    bail,
    error::Result,
    generation::{Completion, Finish, Options, Prompt, Token},
};
use serde_json::{Value, json};

use crate::{Fields, Group, Heading, adapters};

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
    pub(crate) fn new(prompts: Vec<Prompt>, options: Options, mut fields: Fields) -> Result<Self> {
        if prompts.len() * options.n > MAX_ANSWERS {
            bail!("a request has at most {MAX_ANSWERS} answers: its prompts times n");
        }
        if size_of_prompts(&prompts, &options) > MAX_SIZE {
            bail!("a request's prompts, times n, have at most {MAX_SIZE} bytes");
        }
        let groups = adapters::group(prompts, &mut fields)?;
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
    let size = |prompt: &Prompt| match prompt {
        Prompt::Text(text) => text.len() + 16,
        Prompt::Tokens(ids) => 4 * ids.len() + 16,
        Prompt::Chat(chat) => {
            chat.messages.iter().chain(chat.variables.values()).map(of_json).sum::<usize>() + 512
        }
    };
    prompts.iter().map(size).sum::<usize>() * options.n
}

pub trait Reply: Send {
    fn whole(&self, heading: &Heading, completions: Vec<Completion>) -> Value;

    /// The events for the latest token of one completion, which brought `text`.
    fn piece(&self, _: &Heading, _index: usize, _: &Completion, _text: String) -> Vec<Value> {
        Vec::new()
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

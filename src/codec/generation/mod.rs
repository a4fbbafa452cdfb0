//! Requests to generate text, in each dialect's schema, and their replies.

pub mod invocations;
pub mod oip;
pub mod openai;
mod options;

use std::sync::Arc;

use serde_json::Value;

use super::{Fields, Group, Heading, Whole, adapters};
use crate::{
    error::{Error, Result},
    generation::{Completion, Finish, Options, Prompt},
};

/// Prompts times `n`.
const MAX_ANSWERS: usize = 4096;
const MAX_SIZE: usize = 128 << 20;

/// One body, decoded.
pub struct Exchange {
    /// The name in the body's `model`.
    pub model: Option<String>,
    /// Their completions, in order, make the reply.
    pub parts: Vec<Part>,
    pub is_streamed: bool,
    pub reply: Box<dyn Reply>,
}

/// Prompts that go to one adapter.
pub struct Part {
    /// An empty name asks for the base.
    pub adapter: Option<String>,
    pub prompts: Vec<Prompt>,
    pub options: Arc<Options>,
}

impl Part {
    /// About the bytes of its prompts, once for each answer.
    pub fn size(&self) -> usize {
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
                chat.messages.iter().chain(chat.variables.values()).map(of_json).sum::<usize>()
                    + 512
            }
        };
        self.prompts.iter().map(size).sum::<usize>() * self.options.n
    }
}

pub trait Reply: Send {
    fn whole(&self, heading: &Heading, completions: Vec<Completion>) -> Result<Whole>;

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

fn by_adapter(
    prompts: Vec<Prompt>,
    options: Arc<Options>,
    fields: &mut Fields,
) -> Result<Vec<Part>> {
    if prompts.len() * options.n > MAX_ANSWERS {
        return Err(Error::bad_input(format!(
            "a request has at most {MAX_ANSWERS} answers: its prompts times n"
        )));
    }
    let whole = Part { adapter: None, prompts, options: options.clone() };
    if whole.size() > MAX_SIZE {
        return Err(Error::bad_input(format!(
            "a request's prompts, times n, have at most {MAX_SIZE} bytes"
        )));
    }
    let part =
        |Group { adapter, items }| Part { adapter, prompts: items, options: options.clone() };
    Ok(adapters::group(whole.prompts, fields)?.into_iter().map(part).collect())
}

/// As LMI, TGI and KServe name it.
fn finish_reason(completion: &Completion) -> Option<&'static str> {
    completion.finish.map(|finish| match finish {
        Finish::Length => "length",
        Finish::EndToken => "eos_token",
        Finish::Stop => "stop_sequence",
    })
}

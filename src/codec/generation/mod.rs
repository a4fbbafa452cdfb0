//! What the dialects' requests to generate text have in common.

pub(crate) mod blocks;
pub(crate) mod chat;
mod constraint;
pub(crate) mod conversation;
pub mod defaults;
pub(crate) mod messages;
pub mod options;
mod parts;
mod prompts;
mod search;
pub(crate) mod tools;
mod unused;

use berth_core::generation::{Completion, Delta, Finish, Token};
pub use prompts::{Prompts, size_of_prompts};
use serde_json::{Value, json};

use crate::{Heading, Json};

/// A body's prompts, and the way to answer it.
pub type Decoded = (Prompts, Box<dyn Reply>);

pub trait Reply: Send {
    fn whole<'a>(&'a self, heading: &Heading, completions: &'a [Completion]) -> Json<'a>;

    /// The event for the latest token of one completion.
    fn piece<'a>(
        &'a self,
        _: &Heading,
        _index: usize,
        _: &'a Completion,
        _: Delta,
    ) -> Option<Json<'a>> {
        None
    }

    /// In place of a piece, for a stream whose events are named by their `type`.
    fn named_events(&mut self, _: &Heading, _: &Completion, _: &Delta) -> Vec<Value> {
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
        Finish::Stop(_) => "stop_sequence",
    })
}

/// As TGI and KServe describe it.
pub(crate) fn token_json(token: &Token) -> Value {
    json!({"id": token.id, "text": token.text(), "logprob": token.logprob, "special": token.is_special})
}

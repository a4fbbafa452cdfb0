//! A message, whole or as events. Each of its parts is one block.

use std::sync::Arc;

use berth_core::{
    generation::{Completion, Delta, Finish, Options},
    guidance::Part,
};
use serde_json::{Value, json};

use crate::{
    Heading, Json,
    generation::{
        Reply,
        blocks::{Change, changes},
        tools::CallIds,
    },
};

pub struct Message {
    options: Arc<Options>,
    ids: CallIds,
    /// How many blocks have been opened, once the message has been.
    blocks: Option<usize>,
}

fn usage(completion: &Completion) -> Value {
    json!({
        "input_tokens": completion.prompt_tokens - completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": completion.cached_tokens,
        "output_tokens": completion.generated_tokens,
    })
}

impl Message {
    pub fn new(options: Arc<Options>) -> Self {
        Self { options, ids: CallIds::random(), blocks: None }
    }

    /// One that has only been opened is empty.
    fn block(&self, index: usize, part: &Part, is_closed: bool) -> Value {
        let text = if is_closed { part.written() } else { "" };
        match part {
            Part::Reasoning(_) => json!({"type": "thinking", "thinking": text, "signature": ""}),
            Part::Text(_) => json!({"type": "text", "text": text}),
            Part::Call(call) => {
                let input = serde_json::from_str(text).unwrap_or(json!({}));
                json!({"type": "tool_use", "id": self.ids.of(0, index), "name": call.name, "input": input})
            }
        }
    }

    fn ending(&self, completion: &Completion) -> Value {
        let (reason, sequence) = match completion.finish {
            Some(Finish::Length) => ("max_tokens", None),
            _ if completion.calls().next().is_some() => ("tool_use", None),
            Some(Finish::Stop(Some(index))) => {
                ("stop_sequence", self.options.stop.get(usize::from(index)))
            }
            _ => ("end_turn", None),
        };
        json!({"stop_reason": reason, "stop_sequence": sequence})
    }
}

fn message(
    heading: &Heading,
    completion: &Completion,
    blocks: Vec<Value>,
    ending: &Value,
) -> Value {
    json!({
        "id": format!("msg_{}", heading.id),
        "type": "message",
        "role": "assistant",
        "model": heading.model,
        "content": blocks,
        "stop_reason": ending["stop_reason"],
        "stop_sequence": ending["stop_sequence"],
        "usage": usage(completion),
    })
}

impl Reply for Message {
    fn whole<'a>(&'a self, heading: &Heading, completions: &'a [Completion]) -> Json<'a> {
        let completion = &completions[0];
        let blocks =
            completion.parts.iter().enumerate().map(|(index, part)| self.block(index, part, true));
        message(heading, completion, blocks.collect(), &self.ending(completion)).into()
    }

    fn named_events(
        &mut self,
        heading: &Heading,
        completion: &Completion,
        delta: &Delta,
    ) -> Vec<Value> {
        let mut events = Vec::new();
        let before = self.blocks.replace(completion.parts.len());
        if before.is_none() {
            let begun = message(heading, completion, Vec::new(), &Value::Null);
            events.push(json!({"type": "message_start", "message": begun}));
        }
        for change in changes(before.unwrap_or(0), completion, delta) {
            events.push(match change {
                Change::Open(index) => {
                    let block = self.block(index, &completion.parts[index], false);
                    json!({"type": "content_block_start", "index": index, "content_block": block})
                }
                Change::Add(index, text) => {
                    let delta = match completion.parts[index] {
                        Part::Reasoning(_) => json!({"type": "thinking_delta", "thinking": text}),
                        Part::Text(_) => json!({"type": "text_delta", "text": text}),
                        Part::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                    };
                    json!({"type": "content_block_delta", "index": index, "delta": delta})
                }
                Change::Close(index) => json!({"type": "content_block_stop", "index": index}),
            });
        }
        if completion.finish.is_some() {
            let ending = self.ending(completion);
            events.push(
                json!({"type": "message_delta", "delta": ending, "usage": usage(completion)}),
            );
            events.push(json!({"type": "message_stop"}));
        }
        events
    }
}

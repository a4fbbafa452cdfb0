//! A response, whole or as events. Each part of the message is one item.

use berth_core::{
    generation::{Completion, Delta, Finish},
    guidance::Part,
};
use serde_json::{Value, json};

use crate::{
    Fields, Heading, Json,
    generation::{
        Reply,
        blocks::{Change, changes},
        tools::CallIds,
    },
};

pub struct Response {
    echoed: Value,
    ids: CallIds,
    /// How many items, and events, have been sent.
    items: usize,
    events: usize,
}

/// What a response repeats of its request.
pub fn echoed(fields: &Fields) -> Value {
    let mut echoed = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "reasoning": null,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
        "truncation": "disabled",
    });
    for (name, value) in echoed.as_object_mut().into_iter().flatten() {
        if let Some(given) = fields.peek(name) {
            value.clone_from(given);
        }
    }
    echoed
}

fn content(part: &Part, text: &str) -> Value {
    match part {
        Part::Reasoning(_) => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

impl Response {
    pub fn new(echoed: Value) -> Self {
        Self { echoed, ids: CallIds::random(), items: 0, events: 0 }
    }

    fn item_id(&self, index: usize, part: &Part) -> String {
        let prefix = match part {
            Part::Reasoning(_) => "rs",
            Part::Text(_) => "msg",
            Part::Call(_) => "fc",
        };
        format!("{prefix}_{}", self.ids.of(1, index))
    }

    /// One that has only been opened is empty.
    fn item(&self, completion: &Completion, index: usize, is_closed: bool) -> Value {
        let part = &completion.parts[index];
        let contents = Vec::from_iter(is_closed.then(|| content(part, part.written())));
        let mut item = match part {
            Part::Reasoning(_) => json!({"type": "reasoning", "summary": [], "content": contents}),
            Part::Text(_) => json!({"type": "message", "role": "assistant", "content": contents}),
            Part::Call(call) => json!({
                "type": "function_call",
                "call_id": self.ids.of(0, index),
                "name": call.name,
                "arguments": if is_closed { &call.arguments[..] } else { "" },
            }),
        };
        let is_cut = completion.finish == Some(Finish::Length)
            && index + 1 == completion.parts.len()
            && part.call().is_none();
        item["id"] = self.item_id(index, part).into();
        item["status"] = match (is_closed, is_cut) {
            (false, _) => "in_progress",
            (true, true) => "incomplete",
            (true, false) => "completed",
        }
        .into();
        item
    }

    /// `None` is one that has only begun.
    fn response(&self, heading: &Heading, completion: Option<&Completion>) -> Value {
        let is_cut = completion.map(|completion| completion.finish == Some(Finish::Length));
        let items = completion.map(|own| {
            Vec::from_iter((0..own.parts.len()).map(|index| self.item(own, index, true)))
        });
        let usage = completion.map(|completion| {
            json!({
                "input_tokens": completion.prompt_tokens,
                "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": completion.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
                "total_tokens": completion.prompt_tokens + completion.generated_tokens,
            })
        });
        let mut response = json!({
            "id": format!("resp_{}", heading.id),
            "object": "response",
            "created_at": heading.created,
            "model": heading.model,
            "status": is_cut.map_or("in_progress", |is_cut| if is_cut { "incomplete" } else { "completed" }),
            "error": null,
            "incomplete_details": (is_cut == Some(true)).then(|| json!({"reason": "max_output_tokens"})),
            "output": items.unwrap_or_default(),
            "previous_response_id": null,
            "store": false,
            "usage": usage,
        });
        for (name, value) in self.echoed.as_object().into_iter().flatten() {
            response[name] = value.clone();
        }
        response
    }

    /// Each with the end of its type's name.
    fn events_of(&self, completion: &Completion, change: &Change<'_>) -> Vec<(String, Value)> {
        let (Change::Open(index) | Change::Add(index, _) | Change::Close(index)) = *change;
        let part = &completion.parts[index];
        let item = |stage, is_closed| {
            let item = self.item(completion, index, is_closed);
            (format!("output_item.{stage}"), json!({"output_index": index, "item": item}))
        };
        let within = |name: String, key: &str, value: Value| {
            let mut event =
                json!({"item_id": self.item_id(index, part), "output_index": index, key: value});
            match part {
                Part::Call(call) => event["name"] = call.name[..].into(),
                _ => event["content_index"] = 0.into(),
            }
            if name.starts_with("output_text") {
                event["logprobs"] = json!([]);
            }
            (name, event)
        };
        let content_part = |stage, text| {
            let event = within(format!("content_part.{stage}"), "part", content(part, text));
            part.call().is_none().then_some(event)
        };
        let (kind, key) = match part {
            Part::Reasoning(_) => ("reasoning_text", "text"),
            Part::Text(_) => ("output_text", "text"),
            Part::Call(_) => ("function_call_arguments", "arguments"),
        };
        match *change {
            Change::Open(_) => {
                [item("added", false)].into_iter().chain(content_part("added", "")).collect()
            }
            Change::Add(_, text) => vec![within(format!("{kind}.delta"), "delta", text.into())],
            Change::Close(_) => {
                let done = within(format!("{kind}.done"), key, part.written().into());
                [done]
                    .into_iter()
                    .chain(content_part("done", part.written()))
                    .chain([item("done", true)])
                    .collect()
            }
        }
    }
}

impl Reply for Response {
    fn whole<'a>(&'a self, heading: &Heading, completions: &'a [Completion]) -> Json<'a> {
        self.response(heading, completions.first()).into()
    }

    fn named_events(
        &mut self,
        heading: &Heading,
        completion: &Completion,
        delta: &Delta,
    ) -> Vec<Value> {
        let whole = |stage: &str, completion| {
            (stage.to_owned(), json!({"response": self.response(heading, completion)}))
        };
        let mut events = Vec::new();
        if self.events == 0 {
            events.extend([whole("created", None), whole("in_progress", None)]);
        }
        for change in changes(self.items, completion, delta) {
            events.extend(self.events_of(completion, &change));
        }
        if let Some(finish) = completion.finish {
            events.push(whole(
                if finish == Finish::Length { "incomplete" } else { "completed" },
                Some(completion),
            ));
        }
        self.items = completion.parts.len();
        let number = |(name, mut event): (String, Value)| {
            event["type"] = format!("response.{name}").into();
            event["sequence_number"] = self.events.into();
            self.events += 1;
            event
        };
        events.into_iter().map(number).collect()
    }
}

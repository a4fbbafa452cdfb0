//! OpenAI's chat messages, made from another dialect's items or blocks.

use serde_json::{Value, json};

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
}

impl Conversation {
    /// `content` is text, or a list of parts, which may be images.
    pub fn say(&mut self, role: &str, content: Value) {
        if role == "assistant"
            && self
                .messages
                .last()
                .is_some_and(|last| last["role"] == role && last["content"].is_null())
        {
            self.assistant()["content"] = content;
        } else {
            self.messages.push(json!({"role": role, "content": content}));
        }
    }

    /// Many templates take only one system message.
    pub fn instruct(&mut self, content: Value) {
        let parts = |content| if let Value::Array(parts) = content { parts } else { vec![content] };
        match self.messages.last_mut().filter(|last| last["role"] == "system") {
            Some(last) => {
                let mut all = parts(last["content"].take());
                all.extend(parts(content));
                last["content"] = all.into();
            }
            None => self.say("system", content),
        }
    }

    pub fn reason(&mut self, text: &str) {
        if !text.is_empty() {
            self.assistant()["reasoning_content"] = text.into();
        }
    }

    pub fn call(&mut self, id: &Value, name: &Value, arguments: &Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.assistant()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub fn answer_call(&mut self, id: &Value, content: Value) {
        let content = if content.is_null() { "".into() } else { content };
        self.messages.push(json!({"role": "tool", "tool_call_id": id, "content": content}));
    }

    /// One turn's reasoning, text and calls are one message.
    fn assistant(&mut self) -> &mut Value {
        if self.messages.last().is_none_or(|last| last["role"] != "assistant") {
            self.messages.push(json!({"role": "assistant"}));
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }
}

/// As OpenAI's chats describe a tool that another dialect gives flat.
pub fn as_function(tool: &Value, schema_key: &str) -> Value {
    let keys = [
        ("name", "name"),
        ("description", "description"),
        (schema_key, "parameters"),
        ("strict", "strict"),
    ];
    let given = keys.into_iter().filter(|(key, _)| !tool[key].is_null());
    let function: Value = given.map(|(key, own)| (own, tool[key].clone())).collect();
    json!({"type": tool["type"].as_str().unwrap_or("function"), "function": function})
}

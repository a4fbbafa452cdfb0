//! One part of a message, as a `response_template` describes it.

use berth_core::guidance::{Call, Tool};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    calls,
    content::{self, Content, Unreadable},
    delimiter::Delimiter,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Reasoning,
    Text,
    Calls,
}

pub struct Field {
    pub role: Role,
    /// Without one, it has whatever lies outside the others.
    pub open: Option<Delimiter>,
    pub close: Option<Delimiter>,
    content: Content,
    transform: Option<Value>,
    transforms_each: bool,
    /// Its description, less the escapes, in which to look for special tokens.
    pub mentioned: String,
}

#[derive(Deserialize)]
struct Described {
    open: Option<Value>,
    open_pattern: Option<String>,
    close: Option<Value>,
    close_pattern: Option<String>,
    content: Option<String>,
    #[serde(default)]
    content_args: content::Arguments,
    transform: Option<Value>,
    #[serde(default)]
    transform_each: bool,
}

/// From one literal or a list of them, or else from a pattern.
pub fn delimiter(
    literals: Option<Value>,
    pattern: Option<String>,
) -> Result<Option<Delimiter>, String> {
    let literals = match literals {
        None => return pattern.as_deref().map(Delimiter::of_pattern).transpose(),
        Some(Value::String(one)) => vec![one],
        Some(list) => serde_json::from_value(list).map_err(|error| error.to_string())?,
    };
    Delimiter::of_literals(literals).map(Some)
}

impl Field {
    pub fn new(name: &str, description: &Value) -> Result<Self, String> {
        let role = match name {
            "reasoning_content" | "reasoning" | "thinking" | "tool_plan" => Role::Reasoning,
            "content" => Role::Text,
            "tool_calls" => Role::Calls,
            other => return Err(format!("the field {other} is not implemented")),
        };
        let own =
            Described::deserialize(description).map_err(|error| format!("{name}: {error}"))?;
        let open = delimiter(own.open, own.open_pattern)?;
        if open.is_none() && role != Role::Text {
            return Err(format!("{name} with nothing that opens it is not implemented"));
        }
        Ok(Self {
            role,
            open,
            close: delimiter(own.close, own.close_pattern)?,
            content: Content::new(content::Described {
                name: own.content,
                args: own.content_args,
            })?,
            transform: own.transform,
            transforms_each: own.transform_each,
            mentioned: description.to_string().replace('\\', ""),
        })
    }

    /// `scope` has what its delimiters have captured.
    pub fn calls(
        &self,
        body: &str,
        mut scope: Map<String, Value>,
        tools: &[Tool],
    ) -> Result<Vec<Call>, Unreadable> {
        let value = match (self.content.parse(body)?, &self.transform) {
            (value, None) => Some(value),
            (Value::Array(items), Some(template)) if self.transforms_each => {
                let of_item = |item: Value| {
                    let mut scope = scope.clone();
                    scope.extend(item.as_object()?.clone());
                    calls::transform(template, &scope)
                };
                items.into_iter().map(of_item).collect()
            }
            (value, Some(template)) => {
                scope.insert("content".into(), value);
                calls::transform(template, &scope)
            }
        };
        value
            .and_then(|value| calls::read(value, tools, self.content.is_typed()))
            .ok_or(Unreadable::Wrong)
    }
}

//! What an answer must look like, the tools that it may call, and the parts that it comes in.

use serde_json::Value;

use crate::error::{Place, quoted};

#[derive(Debug, Clone)]
pub enum Constraint {
    JsonSchema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// In GBNF, or in llguidance's Lark.
    Grammar(String),
}

#[derive(Debug, Clone)]
pub struct Tool {
    pub name: String,
    /// A JSON Schema.
    pub parameters: Value,
    pub is_strict: bool,
}

impl Tool {
    pub fn place(&self) -> Place {
        Place::Named(format!("the tool {}", quoted(&self.name)))
    }
}

/// There is at least one.
#[derive(Debug, Clone, Default)]
pub struct Tools {
    pub callable: Vec<Tool>,
    /// The answer is calls, and no text.
    pub is_required: bool,
    pub is_parallel: bool,
    /// The model has been shown others too.
    pub is_narrowed: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Guidance {
    pub constraint: Option<Constraint>,
    pub tools: Option<Tools>,
    pub thinking_budget: Option<usize>,
    /// The answer is an assistant's message, and is wanted as its parts.
    pub is_message: bool,
    pub hides_reasoning: bool,
}

impl Guidance {
    /// Whether a grammar decides how calls are written.
    pub fn enforces_calls(&self) -> bool {
        self.tools.as_ref().is_some_and(|tools| {
            let is_strict = tools.callable.iter().any(|tool| tool.is_strict);
            tools.is_required || tools.is_narrowed || is_strict || self.constraint.is_some()
        })
    }

    pub fn has_grammar(&self) -> bool {
        self.constraint.is_some() || self.enforces_calls()
    }

    /// Whether an answer that is cut short is not what was asked for.
    pub fn must_be_whole(&self) -> bool {
        self.constraint.is_some() || self.tools.as_ref().is_some_and(|tools| tools.is_required)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    Call(Call),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl Part {
    /// Goes on with the last of `parts`, if that is text of the same kind.
    pub fn add_to(&self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (Some(Self::Reasoning(last)), Self::Reasoning(text))
            | (Some(Self::Text(last)), Self::Text(text)) => *last += text,
            _ => parts.push(self.clone()),
        }
    }

    /// Its text, or its arguments.
    pub fn written(&self) -> &str {
        let (Self::Reasoning(text) | Self::Text(text) | Self::Call(Call { arguments: text, .. })) =
            self;
        text
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn reasoning(&self) -> Option<&str> {
        if let Self::Reasoning(text) = self { Some(text) } else { None }
    }

    pub fn call(&self) -> Option<&Call> {
        if let Self::Call(call) = self { Some(call) } else { None }
    }
}

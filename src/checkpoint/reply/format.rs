//! Chooses a checkpoint's format: its own `response_template`, and else by what its chat template
//! writes, which is right for a fine-tune that has changed its family's.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    delimiter::Delimiter,
    field::{Field, Role, delimiter},
};

/// For each role, the first that fits is taken.
const FORMATS: [&str; 10] = [
    include_str!("formats/gemma4.json"),
    include_str!("formats/gpt_oss.json"),
    include_str!("formats/qwen_xml.json"),
    include_str!("formats/granite.json"),
    HERMES,
    include_str!("formats/mistral_args.json"),
    include_str!("formats/mistral.json"),
    include_str!("formats/llama3.json"),
    include_str!("formats/think.json"),
    include_str!("formats/magistral.json"),
];
/// For a model that has no other.
const HERMES: &str = include_str!("formats/hermes.json");

#[derive(Deserialize, Default)]
#[serde(default)]
struct Described {
    /// A chat template that writes it has all of these.
    signs: Vec<String>,
    fields: Map<String, Value>,
    calls: Option<CallSyntax>,
    after_reasoning: String,
    before_text: String,
    start_anchor: Option<Value>,
    start_anchor_pattern: Option<String>,
}

/// How a grammar has calls written: the trigger, the start, each call, and the end. Their arguments
/// are always JSON, since that is what a schema can be enforced on.
#[derive(Deserialize, Default, Clone)]
#[serde(default, deny_unknown_fields)]
pub struct CallSyntax {
    /// Where free text turns into calls.
    pub trigger: String,
    pub start: String,
    /// With `{name}` and `{arguments}`.
    pub call: String,
    /// Without one, there is a single call.
    pub separator: Option<String>,
    pub end: String,
}

#[derive(Default)]
pub struct ReplyFormat {
    pub(super) fields: Vec<Arc<Field>>,
    /// What reads the calls that `calls` writes.
    pub(super) enforced: Option<Arc<Field>>,
    /// Where a prompt's last message starts.
    pub(super) anchor: Option<Delimiter>,
    pub calls: CallSyntax,
    /// What the model would write between its reasoning and the rest.
    pub after_reasoning: String,
    pub before_text: String,
}

impl ReplyFormat {
    /// `chat` is the source of its chat template.
    pub fn new(own: Option<&Value>, chat: &str) -> Result<Self, String> {
        let mut format = Self::default();
        if let Some(own) = own {
            let own = Described::deserialize(own).map_err(|error| error.to_string())?;
            format.anchor = delimiter(own.start_anchor.clone(), own.start_anchor_pattern.clone())?;
            format.add(Described { calls: None, ..own })?;
        }
        let described =
            |text| serde_json::from_str::<Described>(text).map_err(|error| error.to_string());
        for text in FORMATS {
            let known = described(text)?;
            if known.signs.iter().all(|sign| chat.contains(sign)) {
                format.add(known)?;
            }
        }
        format.add(described(HERMES)?)?;
        Ok(format)
    }

    /// Takes what it still lacks.
    fn add(&mut self, other: Described) -> Result<(), String> {
        let taken = Vec::from_iter(self.fields.iter().map(|field| field.role));
        for (name, description) in &other.fields {
            let field = Arc::new(Field::new(name, description)?);
            if let (Role::Calls, None, Some(calls)) = (field.role, &self.enforced, &other.calls) {
                self.enforced = Some(field.clone());
                self.calls = calls.clone();
            }
            if !taken.contains(&field.role) {
                self.fields.push(field);
            }
        }
        if self.after_reasoning.is_empty() {
            self.after_reasoning = other.after_reasoning;
        }
        if self.before_text.is_empty() {
            self.before_text = other.before_text;
        }
        Ok(())
    }

    pub fn has_reasoning(&self) -> bool {
        self.fields.iter().any(|field| field.role == Role::Reasoning)
    }

    /// What opens its reasoning and what closes it, if it reasons and they are plain text.
    pub fn reasoning_marks(&self) -> [Option<&str>; 2] {
        let Some(field) = self.fields.iter().find(|field| field.role == Role::Reasoning) else {
            return [None; 2];
        };
        [&field.open, &field.close].map(|end| end.as_ref()?.literal.as_deref())
    }
}

//! A JSON object whose fields are taken one by one, so that none can go unnoticed.

use std::{collections::BTreeSet, ops::RangeInclusive};

use berth_core::{
    bad_input, bail,
    error::{Error, Place, Result, quoted, shortened},
    generation_keys, text,
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::json_text::{parse, parse_if_text};

/// Callers choose the names, so the memory of warnings needs a bound.
const MAX_WARNINGS: usize = 64;

/// They say something about the caller or another server, and nothing about the answer.
const WITHOUT_MEANING: [&str; 10] = [
    "metadata",
    "options",
    "pad_token_id",
    "parallel_tool_calls",
    "priority",
    "prompt_cache_key",
    "service_tier",
    "store",
    "use_cache",
    "user",
];

/// For a feature that berth lacks, whether this value leaves it off.
fn is_off(name: &str, value: &Value) -> Option<bool> {
    let is_empty = [json!(false), json!(0), json!(""), json!([]), json!({})].contains(value);
    Some(match name {
        "tools"
        | "lora_path"
        | "functions"
        | "grammar"
        | "guided_json"
        | "guided_regex"
        | "guided_choice"
        | "guided_grammar"
        | "structured_outputs"
        | "suffix"
        | "audio"
        | "bad_words"
        | "allowed_token_ids"
        | "watermark"
        | "use_beam_search"
        | "return_tensors"
        | "continue_final_message"
        | "chat_template" => is_empty,
        "tool_choice" | "function_call" => value == "none" || value == "auto",
        "response_format" => is_empty || value["type"] == "text",
        "modalities" => *value == json!(["text"]),
        "best_of" => value.as_f64() == Some(1.0),
        _ => return None,
    })
}

#[derive(Default, Clone)]
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        if body.trim_ascii().is_empty() {
            bail!("the body is empty");
        }
        Self::of(parse(&text::decode(body)?)?)
    }

    /// A null counts as missing.
    pub fn of(value: Value) -> Result<Self> {
        let Value::Object(mut fields) = value else {
            bail!("a JSON object is expected");
        };
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn into_value(self) -> Value {
        self.0.into()
    }

    pub fn into_map(self) -> Map<String, Value> {
        self.0
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.shift_remove(name).map(T::deserialize).transpose();
        value.map_err(|error| {
            Error::bad_input(shortened(&error.to_string(), 200)).at(Place::Named(name.to_owned()))
        })
    }

    /// Takes a field, and drops it if it is zero, false or empty.
    pub fn take_nonempty(&mut self, name: &str) -> Result<Option<Value>> {
        Ok(self.take::<Value>(name)?.filter(|value| !generation_keys::is_empty(value)))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| bad_input!("{name} is missing"))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// A flag that may have come as text, in a query.
    pub fn switch(&mut self, name: &str, default: bool) -> Result<bool> {
        match self.take::<Value>(name)? {
            None => Ok(default),
            Some(Value::Bool(is_on)) => Ok(is_on),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("true") => Ok(true),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("false") => Ok(false),
            Some(_) => Err(bad_input!("{name} is true or false")),
        }
    }

    /// Text that is neither missing nor empty.
    pub fn text(&mut self, name: &str) -> Result<String> {
        let text = self.take::<String>(name)?.filter(|text| !text.is_empty());
        text.ok_or_else(|| bad_input!("{name} is missing"))
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        if self.0.get(name).is_some_and(|value| !value.is_number()) {
            bail!("{name} must be a number");
        }
        match self.take(name)? {
            Some(number) if !range.contains(&number) => {
                Err(bad_input!("{name} must be from {} to {}", range.start(), range.end()))
            }
            number => Ok(number),
        }
    }

    /// The first of these names that is given.
    pub fn count(&mut self, names: &[&str], least: usize, most: usize) -> Result<Option<usize>> {
        let mut first = None;
        for name in names {
            let number = self.number(name, least as f64..=most as f64)?;
            if number.is_some_and(|number| number.fract() != 0.0) {
                bail!("{name} must be a whole number");
            }
            first = first.or(number.map(|number| number as usize));
        }
        Ok(first)
    }

    /// A list, or one item by itself.
    pub fn list<T: DeserializeOwned>(&mut self, name: &str) -> Result<Vec<T>> {
        match self.0.get(name) {
            Some(Value::Array(_)) => self.required(name),
            _ => Ok(Vec::from_iter(self.take(name)?)),
        }
    }

    /// Takes a field only if it has this number, which has a meaning of its own.
    pub fn take_if(&mut self, name: &str, number: i64) -> bool {
        self.peek(name).is_some_and(|value| value == number) && self.0.shift_remove(name).is_some()
    }

    /// Takes the fields of which `read` makes something.
    pub fn take_each<T>(&mut self, read: impl Fn(&str, &Value) -> Option<T>) -> Vec<(String, T)> {
        let mut taken = Vec::new();
        self.0.retain(|name, value| {
            read(name, value).map(|made| taken.push((name.clone(), made))).is_none()
        });
        taken
    }

    /// Brings the fields of an inner object up beside these, over any of the same name.
    pub fn open(&mut self, name: &str) -> Result<()> {
        let inner = self.take(name)?.map(|inner| self.add(inner));
        inner.transpose().map(drop).map_err(|error| error.at(Place::Named(name.to_owned())))
    }

    /// v2's parameters hold no objects, so Triton's clients send one as text.
    pub fn add(&mut self, object: Value) -> Result<()> {
        self.0.extend(Self::of(parse_if_text(object)?)?.0);
        Ok(())
    }

    pub fn set_default(&mut self, name: &str, value: impl Into<Value>) {
        self.0.entry(name).or_insert(value.into());
    }

    /// Adds the fields of `weaker` that these lack.
    pub fn fall_back_on(&mut self, weaker: &Map<String, Value>) {
        for (name, value) in weaker {
            self.0.entry(name).or_insert_with(|| value.clone());
        }
    }

    /// Refuses what is left if it would have changed the answer, and warns of the rest once.
    pub fn finish(self) -> Result<()> {
        static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        for (name, value) in &self.0 {
            match is_off(name, value) {
                Some(false) => bail!("{name} is not supported"),
                None if !WITHOUT_MEANING.contains(&name.as_str()) => {
                    let parameter = quoted(name);
                    let mut warned = WARNED.lock();
                    if warned.len() < MAX_WARNINGS && warned.insert(parameter.clone()) {
                        tracing::warn!(
                            parameter,
                            "berth does not know this parameter, so it has no effect"
                        );
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

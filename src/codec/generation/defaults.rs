//! A generator's own defaults, from the setting `parameters`.

use berth_core::error::Result;
use serde_json::{Map, Value};

use super::options;
use crate::{Fields, json_text::parse_if_text};

pub type Defaults = Map<String, Value>;

/// Under these a body holds more options, as an object or as its text.
pub(crate) const OPTION_KEYS: [&str; 2] = ["parameters", "sampling_parameters"];

/// A request that has any name of a group has spoken for all of them.
const ALIASES: [&str; 8] = [
    "max_completion_tokens max_new_tokens max_tokens max_output_tokens max_length",
    "min_new_tokens min_tokens min_length",
    "n num_return_sequences",
    "stop stop_sequences stop_strings",
    "truncate truncate_prompt_tokens",
    "ignore_eos ignore_eos_token",
    "temperature do_sample",
    "response_format grammar structured_outputs guided_json guided_regex guided_choice \
     guided_grammar guided_json_object",
];

/// Adds those on which the request is silent.
pub fn apply(fields: &mut Fields, defaults: &Defaults) {
    if defaults.is_empty() {
        return;
    }
    let inner = OPTION_KEYS.map(|key| parse_if_text(fields.peek(key)?.clone()).ok());
    let has =
        |name: &str| fields.has(name) || inner.iter().flatten().any(|inner| !inner[name].is_null());
    let is_given = |name: &str| {
        let group = ALIASES.iter().find(|group| group.split(' ').any(|alias| alias == name));
        group.unwrap_or(&name).split(' ').any(has)
    };
    let missing = defaults.iter().filter(|(name, value)| !value.is_null() && !is_given(name));
    let missing = missing.map(|(name, value)| (name.clone(), value.clone())).collect();
    fields.fall_back_on(&missing);
}

pub fn over(stronger: Defaults, weaker: &Defaults) -> Defaults {
    let mut fields = Fields::of(stronger.into()).unwrap_or_default();
    apply(&mut fields, weaker);
    fields.into_map()
}

/// Finds a value that every request would be refused for.
pub fn check(defaults: &Defaults) -> Result<()> {
    options::read(&mut Fields::of(defaults.clone().into())?).map(drop)
}

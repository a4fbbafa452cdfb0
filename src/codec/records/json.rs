//! A line of JSON as a record.

use std::{collections::HashMap, sync::Once};

use berth_core::{bad_input, error::Result, text::trim_start};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::record::{Id, Input, Record};
use crate::{
    choice::Cells,
    csv::{Expected, Rows, Scope, Syntax},
    json::entries,
    json_text::parse,
    non_finite::Masked,
    openai::batch,
    tasks::PAIRS,
};

/// How many lines show which keys the records have.
const SAMPLE: usize = 16;
/// They stay with a record, whatever its inputs are.
const OPTIONS: [&str; 4] = ["model", "adapter", "adapters", "parameters"];

/// The chosen columns, as far as the records have them.
pub struct Keys {
    pub(super) ids: Vec<String>,
    inputs: Vec<String>,
    takes: Cells,
    keeps_names: bool,
    pub(super) are_requests: bool,
}

type Entries<'a> = Vec<(String, &'a str)>;

fn is_whole(text: &[u8]) -> bool {
    str::from_utf8(text).is_ok_and(|text| parse::<IgnoredAny>(&Masked::of(text).text).is_ok())
}

pub(super) fn is_document(start: &[u8], is_final: bool, scope: Scope) -> Result<bool> {
    let start = trim_start(start);
    let first = start.split(|&byte| byte == b'\n').next().unwrap_or_default().trim_ascii();
    let only_opens = matches!(first, b"[" | b"{");
    let is_one = if is_final { !is_whole(first) && is_whole(start) } else { only_opens };
    if only_opens && !is_one && scope == Scope::File {
        let error = bad_input!("it is neither one JSON value, nor one on each line");
        return Err(error.advise("`jq -c .` finds a fault, or puts each value on one line"));
    }
    Ok(is_one)
}

/// A list of objects is one record, which cannot be what is meant if their keys are chosen.
pub(super) fn refuse_array(start: &[u8], Expected { settings, .. }: Expected<'_>) -> Result<()> {
    let start = trim_start(start);
    let Some(items) = start.strip_prefix(b"[") else { return Ok(()) };
    let first = serde_json::Deserializer::from_slice(items).into_iter().next();
    let first: HashMap<String, IgnoredAny> = first.and_then(Result::ok).unwrap_or_default();
    if settings.chosen_columns().any(|key| first.contains_key(key)) {
        let advice = "save one on each line, as pandas does with lines=True";
        return Err(bad_input!("the records are all in one JSON array").advise(advice));
    }
    Ok(())
}

/// Whether a body that calls itself JSON is JSON Lines.
pub fn has_several_lines(text: &str) -> bool {
    let mut lines = Rows::new(text.as_bytes(), Syntax::lines_of(text.as_bytes()));
    let first = lines.next();
    lines.next().is_some() && first.is_some_and(|first| is_whole(first.text.as_bytes()))
}

fn position(entries: &Entries<'_>, key: &str) -> Option<usize> {
    let exact = entries.iter().position(|(name, _)| name == key);
    exact.or_else(|| entries.iter().position(|(name, _)| name.trim().eq_ignore_ascii_case(key)))
}

impl Keys {
    pub(super) fn find(start: &[u8], expected: Expected<'_>) -> Self {
        let Expected { settings, takes, keeps_names, .. } = expected;
        let lines = Vec::from_iter(Rows::new(start, Syntax::lines_of(start)).take(SAMPLE));
        let objects = Vec::from_iter(lines.iter().filter_map(|line| entries(&line.text).ok()));
        let is_there = |key: &&String| objects.iter().any(|object| position(object, key).is_some());
        let inputs = settings.input_columns.as_deref().unwrap_or_default();
        if !settings.chosen_columns().all(|key| is_there(&key)) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("--id-columns or --input-columns names a key that the JSON lacks")
            });
        }
        let are_requests =
            takes.are_text() && objects.iter().any(|object| batch::is_request(object));
        let ids = settings.id_columns.iter().filter(is_there).cloned();
        Self {
            ids: if are_requests { vec![batch::ID.to_owned()] } else { ids.collect() },
            inputs: if inputs.iter().all(|key| is_there(&key)) {
                inputs.into()
            } else {
                Vec::new()
            },
            takes,
            keeps_names,
            are_requests,
        }
    }

    pub(super) fn record(&self, line: usize, text: &str) -> Record {
        if self.ids.is_empty() && self.inputs.is_empty() {
            return Record::new(line, Ok(Input::Json(text.to_owned())));
        }
        let is_object = text.trim_start().starts_with('{');
        match entries(text) {
            Ok(entries) => {
                let ids = self.ids.iter().map(|key| id_in(&entries, key)).collect();
                Record { ids, ..Record::new(line, self.input_of(entries).map(Input::Json)) }
            }
            Err(error) if is_object => Record::new(line, Err(error)),
            Err(_) => Record::new(line, Ok(Input::Json(text.to_owned()))),
        }
    }

    fn input_of(&self, mut entries: Entries<'_>) -> Result<String> {
        if self.inputs.is_empty() {
            for key in &self.ids {
                position(&entries, key).map(|index| entries.remove(index));
            }
            return Ok(object_of(&entries));
        }
        let pick = |key: &String| {
            let found = position(&entries, key).map(|index| (key.clone(), entries[index].1));
            found.ok_or_else(|| bad_input!("{key} is missing"))
        };
        let inputs = self.inputs.iter().map(pick).collect::<Result<_>>()?;
        let is_chosen = |name: &String| self.ids.contains(name) || self.inputs.contains(name);
        entries.retain(|(name, _)| OPTIONS.contains(&name.as_str()) && !is_chosen(name));
        Ok(request_of(inputs, entries, self.takes, self.keeps_names))
    }
}

fn id_in(entries: &Entries<'_>, key: &str) -> Id {
    Id::Json(position(entries, key).map_or("null", |index| entries[index].1).to_owned())
}

/// A line of OpenAI's batch format.
pub(super) fn request_record(line: usize, text: &str) -> Record {
    match entries(text) {
        Ok(entries) => {
            let input = batch::read(&entries).map(|request| Input::Request(request.into()));
            Record { ids: vec![id_in(&entries, batch::ID)], ..Record::new(line, input) }
        }
        Err(error) => Record::new(line, Err(error)),
    }
}

fn object_of(entries: &[(String, &str)]) -> String {
    let entries = entries.iter().map(|(key, value)| format!("{}:{value}", Value::from(&key[..])));
    format!("{{{}}}", Vec::from_iter(entries).join(","))
}

/// What a caller would send for these chosen `inputs`, whose values are JSON.
pub fn request_of(
    inputs: Entries<'_>,
    options: Entries<'_>,
    takes: Cells,
    keeps_names: bool,
) -> String {
    let values = Vec::from_iter(inputs.iter().map(|(_, value)| *value));
    let content = match (takes, &values[..]) {
        (Cells::Any, [only]) if !keeps_names && !only.starts_with('"') => return only.to_string(),
        (Cells::Any, _) if keeps_names || values.len() > 1 => {
            return object_of(&[inputs, options].concat());
        }
        (Cells::Numbers, _) if !values.iter().any(|value| value.starts_with(['[', '{', '"'])) => {
            format!("[{}]", values.join(","))
        }
        (_, [only]) => only.to_string(),
        (Cells::TextOrPair | Cells::Pair, &[first, second]) => {
            object_of(&[(PAIRS[0][0].into(), first), (PAIRS[0][1].into(), second)])
        }
        _ => object_of(&inputs),
    };
    object_of(&[vec![("inputs".to_owned(), content.as_str())], options].concat())
}

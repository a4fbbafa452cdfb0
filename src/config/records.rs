//! How a body of records is read.

use berth_core::{error::Result, records::RecordSettings};

use crate::{
    Layers,
    values::{self, Parsed},
};

pub(super) fn read(layers: &Layers) -> Result<RecordSettings> {
    let all = ["on-bad-record", "csv-header", "input-columns", "id-columns", "whole-bodies"];
    Ok(RecordSettings {
        are_given: all.iter().any(|name| layers.is_given(name)),
        marks: layers.required("on-bad-record", marks)?,
        input_columns: layers.optional("input-columns", columns)?,
        id_columns: layers.optional("id-columns", columns)?.unwrap_or_default(),
    })
}

fn marks(text: &str) -> Parsed<bool> {
    match text.to_lowercase().as_str() {
        "fail" => Ok(false),
        "mark" => Ok(true),
        _ => Err("give fail or mark".into()),
    }
}

/// A list of numbers in `berth.toml` arrives in its brackets.
fn columns(text: &str) -> Parsed<Vec<String>> {
    values::names(&text.trim_matches(['[', ']']).replace('"', ""))
}

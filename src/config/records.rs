//! How a body of records is read, and what a batch transform job is told.

use berth_core::{
    error::Result,
    format::{Format, RecordSettings},
};

use crate::{
    Layers,
    values::{self, Parsed},
};

pub(super) fn read(layers: &Layers) -> Result<RecordSettings> {
    Ok(RecordSettings {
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

/// What a transform job has set for itself.
#[derive(Debug, Default)]
pub struct JobSettings {
    pub payload_mb: Option<u64>,
    pub concurrency: Option<u64>,
    pub is_single_record: bool,
    /// The SDK's local mode, which spells the strategies in another way.
    pub is_local: bool,
}

impl JobSettings {
    /// The concurrency, the strategy and the payload in MB. Their product may not pass 100.
    pub fn offer(&self, usual_payload_mb: u64, usual_concurrency: u64) -> (u64, &'static str, u64) {
        const MOST_MB: u64 = 100;
        let room = |other: u64| (MOST_MB / other.max(1)).max(1);
        let payload = self
            .payload_mb
            .unwrap_or(usual_payload_mb.clamp(1, room(self.concurrency.unwrap_or(1))));
        let strategy = match (self.is_single_record, self.is_local) {
            (false, false) => "MULTI_RECORD",
            (true, false) => "SINGLE_RECORD",
            (false, true) => "MultiRecord",
            (true, true) => "SingleRecord",
        };
        (self.concurrency.unwrap_or(usual_concurrency.min(room(payload))), strategy, payload)
    }
}

/// The flags of `berth transform`.
pub struct TransformSettings {
    pub input: String,
    pub output: String,
    pub input_format: Option<Format>,
    /// Whether that is TSV, if it was given.
    pub has_tabs: Option<bool>,
    pub output_format: Option<Format>,
}

impl TransformSettings {
    pub fn read(layers: &Layers) -> Result<Self> {
        Ok(Self {
            input: layers.required("input", values::text)?,
            output: layers.required("output", values::text)?,
            input_format: layers.optional("input-format", format)?,
            has_tabs: layers
                .optional("input-format", |name| Ok(name.eq_ignore_ascii_case("tsv")))?,
            output_format: layers.optional("output-format", format)?,
        })
    }
}

fn format(text: &str) -> Parsed<Format> {
    let format = Format::from_extension(&text.to_lowercase()).or(values::format(text).ok());
    format.filter(|&format| format != Format::Npy).ok_or("give csv or jsonl".into())
}

//! The flags of `berth transform`.

use berth_core::{
    error::Result,
    format::Format,
    records::{HeaderLine, RecordFormat},
};

pub use crate::shard::Shard;
use crate::{
    Layers, Variables,
    table::Flag,
    values::{self, Parsed},
};

#[rustfmt::skip]
pub(super) const FLAGS: [Flag; 9] = [
    ("input", "SOURCE", "A file, a folder or s3://; gzip is recognised"),
    ("output", "FOLDER", "A folder or s3:// prefix, which gets NAME.out for each file"),
    ("input-format", "csv|tsv|jsonl|parquet|file", "With file, each is one record [default: by each file's extension]"),
    ("output-format", "csv|jsonl|parquet", "[default: the input's]"),
    ("include", "PATTERN", "Take only the files whose name or path matches, such as '*.jpg'; repeatable"),
    ("header-line", "N|none", "The line that is a CSV file's header; those above it are passed over [default: from the file]"),
    ("shard", "I/N|auto/N", "Take share I of N, counted from 0; auto is the index that Kubernetes, AWS Batch or SageMaker Processing gives"),
    ("on-change", "keep|redo", "What becomes of a finished output whose model or settings have changed; either way it is reported [default: keep]"),
    ("sample-rows", "N", "Show the answers to the first N records and forecast the job, writing nothing"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    Csv,
    Tsv,
    Json,
    Parquet,
    /// The whole of it is one record.
    File,
}

pub struct TransformSettings {
    pub input: String,
    /// Empty if only a sample is asked for.
    pub output: String,
    pub input_format: Option<InputFormat>,
    pub output_format: Option<RecordFormat>,
    pub include: Vec<String>,
    pub header_line: HeaderLine,
    pub shard: Shard,
    pub redoes_changed: bool,
    pub sample_rows: Option<usize>,
}

impl TransformSettings {
    pub fn read(layers: &Layers, variables: &Variables) -> Result<Self> {
        let shard = layers.optional("shard", values::text)?;
        let sample_rows = layers.optional("sample-rows", values::count)?;
        Ok(Self {
            input: layers.required("input", values::text)?,
            output: match sample_rows {
                Some(_) => layers.optional("output", values::text)?.unwrap_or_default(),
                None => layers.required("output", values::text)?,
            },
            input_format: layers.optional("input-format", input_format)?,
            output_format: layers.optional("output-format", output_format)?,
            include: layers.every("include", values::text)?,
            header_line: layers.optional("header-line", header_line)?.unwrap_or_default(),
            shard: shard.map_or(Ok(Shard::ONLY), |text| Shard::read(&text, variables))?,
            redoes_changed: layers.optional("on-change", redoes)? == Some(true),
            sample_rows,
        })
    }
}

impl InputFormat {
    pub fn from_extension(extension: &str) -> Option<Self> {
        match extension {
            "tsv" => Some(Self::Tsv),
            "parquet" | "parq" | "pq" => Some(Self::Parquet),
            _ => Format::from_extension(extension).and_then(Self::of),
        }
    }

    fn of(format: Format) -> Option<Self> {
        match format {
            Format::Csv => Some(Self::Csv),
            Format::Json | Format::JsonLines => Some(Self::Json),
            Format::Npy => None,
        }
    }

    /// That of its answers, unless another is asked for.
    pub fn usual_output(self) -> RecordFormat {
        match self {
            Self::Csv | Self::Tsv => RecordFormat::Csv,
            Self::Json | Self::File => RecordFormat::JsonLines,
            Self::Parquet => RecordFormat::Parquet,
        }
    }
}

fn input_format(text: &str) -> Parsed<InputFormat> {
    let name = text.to_lowercase();
    let by_media_type = || values::format(text).ok().and_then(InputFormat::of);
    let format = InputFormat::from_extension(&name).or_else(by_media_type);
    let format = format.or((name == "file").then_some(InputFormat::File));
    format.ok_or("give csv, tsv, jsonl, parquet or file".into())
}

fn output_format(text: &str) -> Parsed<RecordFormat> {
    let format = input_format(text).ok().filter(|&format| format != InputFormat::File);
    format.map(InputFormat::usual_output).ok_or("give csv, jsonl or parquet".into())
}

fn redoes(text: &str) -> Parsed<bool> {
    match text.to_lowercase().as_str() {
        "keep" => Ok(false),
        "redo" => Ok(true),
        _ => Err("give keep or redo".into()),
    }
}

fn header_line(text: &str) -> Parsed<HeaderLine> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(HeaderLine::Auto),
        "none" => Ok(HeaderLine::None),
        _ => values::count(text)
            .map(HeaderLine::At)
            .map_err(|_| "give a line from 1, or none".into()),
    }
}

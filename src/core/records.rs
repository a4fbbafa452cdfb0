//! What the settings and the codecs both say of records.

use crate::format::Format;

/// The formats that answers to records can have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecordFormat {
    Csv,
    JsonLines,
    Parquet,
}

impl RecordFormat {
    /// What a model is asked for. Parquet's columns are made of JSON.
    pub fn of_answer(self) -> Format {
        if self == Self::Csv { Format::Csv } else { Format::JsonLines }
    }
}

impl From<Format> for RecordFormat {
    fn from(format: Format) -> Self {
        if format == Format::Csv { Self::Csv } else { Self::JsonLines }
    }
}

/// Which line of a CSV file is its header.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum HeaderLine {
    #[default]
    Auto,
    None,
    /// Counted from 1.
    At(usize),
}

#[derive(Clone, Default)]
pub struct RecordSettings {
    /// Whether a bad record gets an error line, in place of failing its body.
    pub marks: bool,
    pub input_columns: Option<Vec<String>>,
    pub id_columns: Vec<String>,
    /// Whether any setting for records was given, even at its default.
    pub are_given: bool,
}

impl RecordSettings {
    /// The ids, and then the inputs.
    pub fn chosen_columns(&self) -> impl Iterator<Item = &String> {
        self.id_columns.iter().chain(self.input_columns.iter().flatten())
    }

    pub fn chooses_columns(&self) -> bool {
        self.input_columns.is_some() || !self.id_columns.is_empty()
    }
}

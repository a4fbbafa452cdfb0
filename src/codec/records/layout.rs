//! What all the records of a body or a file have in common.

use std::sync::{Arc, OnceLock};

use berth_core::{
    error::{Error, Place, Result},
    format::Format,
};

use super::{
    json::Keys,
    record::{Content, Input, Record},
};
use crate::{
    csv::{Columns, Expected, Scope, Syntax},
    parquet::Batch,
    tasks::images,
};

pub struct Layout {
    pub source: Source,
    pub id_names: Vec<String>,
    /// Those of the columns that the model gets by their position, in lower case.
    pub input_names: Vec<String>,
    /// Whether a bad record gets an error in its place, and fails nothing.
    pub marks: bool,
    pub scope: Scope,
    /// Whether a script needs the header above each record, once that is known.
    pub script_reads_header: OnceLock<bool>,
    pub(super) syntax: Syntax,
}

pub enum Source {
    Csv(Columns),
    JsonLines(Keys),
    /// One JSON document on several lines.
    Document,
    /// OpenAI's batch format.
    Requests,
    /// Each line is one text, whatever it holds.
    Lines,
    Parquet,
    /// The whole of it is one record.
    File,
}

pub struct Records {
    pub all: Vec<Record>,
    pub layout: Arc<Layout>,
    /// In place of `all`, until it is unpacked.
    pub block: Option<Block>,
}

/// Rows of numbers. A record for each would cost a small model a tenth of its time.
pub struct Block {
    pub batch: Arc<Batch>,
    pub rows: usize,
    pub first_line: usize,
}

impl Layout {
    pub fn new(source: Source, id_names: Vec<String>, expected: Expected<'_>) -> Self {
        let syntax = match &source {
            Source::Csv(columns) => Syntax::Csv(columns.delimiter),
            _ => Syntax::Lines(b'\n'),
        };
        Self {
            source,
            id_names,
            input_names: Vec::new(),
            script_reads_header: OnceLock::new(),
            marks: expected.settings.marks,
            scope: expected.scope,
            syntax,
        }
    }

    /// From the start of a text, which is all of it if `is_final`.
    pub fn of_csv(start: &[u8], is_final: bool, expected: Expected<'_>) -> Result<Self> {
        let columns = Columns::find(start, is_final, expected)?;
        let id_names = columns.choice.id_names.clone();
        let input_names = columns.choice.input_names(&columns.names);
        Ok(Self { input_names, ..Self::new(Source::Csv(columns), id_names, expected) })
    }

    /// From the start of JSON or JSON Lines, which is all of it if `is_final`.
    pub fn of_json(start: &[u8], is_final: bool, expected: Expected<'_>) -> Result<Self> {
        super::json::refuse_array(start, expected)?;
        let keys = Keys::find(start, expected);
        let id_names = keys.ids.clone();
        let is_document = super::json::is_document(start, is_final, expected.scope)?;
        let layout = match keys.are_requests {
            _ if is_document => Self::new(Source::Document, Vec::new(), expected),
            // The format has a place for each request's error.
            true => Self { marks: true, ..Self::new(Source::Requests, id_names, expected) },
            false => Self::new(Source::JsonLines(keys), id_names, expected),
        };
        Ok(Self { syntax: Syntax::lines_of(start), ..layout })
    }

    pub fn of_lines(start: &[u8], expected: Expected<'_>) -> Self {
        Self { syntax: Syntax::lines_of(start), ..Self::new(Source::Lines, Vec::new(), expected) }
    }

    pub fn columns(&self) -> Option<&Columns> {
        if let Source::Csv(columns) = &self.source { Some(columns) } else { None }
    }

    /// What a record is, to a script.
    pub fn format(&self) -> Format {
        if self.columns().is_some() { Format::Csv } else { Format::Json }
    }

    /// Says where a record's error is.
    pub fn locate(&self, error: Error, line: usize) -> Error {
        match self.source {
            Source::File => error,
            Source::Parquet => error.at(Place::Named(format!("row {line}"))),
            _ => error.at(Place::Line(line)),
        }
    }

    /// For a model that takes tensors too.
    pub fn holds_image(&self, input: &Input) -> bool {
        match input {
            Input::Json(text) => images::are_in_json(text.as_bytes()),
            Input::Csv(_) => {
                str::from_utf8(&input.body(self.columns())).is_ok_and(images::is_in_cell)
            }
            Input::File(media_type, _) => *media_type != Format::Npy.media_type(),
            Input::Texts(_) | Input::Request(_) => true,
            Input::Numbers(..) => false,
        }
    }
}

impl Records {
    pub fn new(all: Vec<Record>, layout: Arc<Layout>) -> Self {
        Self { all, layout, block: None }
    }

    /// Without headers.
    pub fn count(&self) -> usize {
        let listed = self.all.iter().filter(|record| !record.is_header());
        listed.count() + self.block.as_ref().map_or(0, |block| block.rows)
    }

    pub fn unpack(&mut self) {
        let Some(Block { batch, rows, first_line }) = self.block.take() else { return };
        let record = |row| Record::new(first_line + row, Ok(Input::Numbers(batch.clone(), row)));
        self.all.extend((0..rows).map(record));
    }

    /// Each with its place.
    pub fn errors(&self) -> impl Iterator<Item = Error> {
        self.all.iter().filter_map(|record| match &record.content {
            Content::Bad(error) => Some(self.layout.locate(error.clone(), record.line)),
            _ => None,
        })
    }
}

//! One record, from its input to its answer.

use std::sync::Arc;

use berth_core::{
    bad_input,
    error::{Error, Result},
    infer::Response,
    media::Media,
    task::Item,
};
use bytes::Bytes;
use serde_json::Value;

use crate::{
    csv::{Columns, Row},
    openai::batch,
    parquet::Batch,
    tasks::{images, item_of},
};

pub struct Record {
    /// Where it starts, counted from 1. In Parquet, its row.
    pub line: usize,
    pub ids: Vec<Id>,
    pub content: Content,
}

pub enum Id {
    Text(String),
    /// As it was written.
    Json(String),
}

pub enum Content {
    Header,
    Input(Input),
    Bad(Error),
    /// Without its ids and its line's end.
    Answer(Vec<u8>),
    /// A row of these tensors, for a format that keeps numbers as they are.
    Row(Arc<Response>, usize),
}

/// What a record holds for the model.
#[derive(Clone)]
pub enum Input {
    Json(String),
    /// With the cells that are not the model's.
    Csv(Row<'static>),
    /// One text, or a pair.
    Texts(Vec<String>),
    /// With its media type.
    File(String, Bytes),
    /// A row of these columns of numbers.
    Numbers(Arc<Batch>, usize),
    Request(Box<batch::Request>),
}

impl Record {
    pub fn new(line: usize, input: Result<Input>) -> Self {
        Self { line, ids: Vec::new(), content: input.map_or_else(Content::Bad, Content::Input) }
    }

    pub fn is_header(&self) -> bool {
        matches!(self.content, Content::Header)
    }

    pub fn input(&self) -> Option<&Input> {
        if let Content::Input(input) = &self.content { Some(input) } else { None }
    }

    /// Leaves an empty answer in its place.
    pub fn take_input(&mut self) -> Option<Input> {
        match std::mem::replace(&mut self.content, Content::Answer(Vec::new())) {
            Content::Input(input) => return Some(input),
            other => self.content = other,
        }
        None
    }
}

impl Id {
    pub fn to_json(&self) -> String {
        match self {
            Self::Text(text) => Value::from(text.as_str()).to_string(),
            Self::Json(json) => json.clone(),
        }
    }

    pub fn to_text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Json(json) if json == "null" => String::new(),
            Self::Json(json) => serde_json::from_str(json).unwrap_or_else(|_| json.clone()),
        }
    }
}

impl Input {
    pub fn size(&self) -> usize {
        match self {
            Self::Json(text) => text.len(),
            Self::Csv(row) => row.text.len(),
            Self::Texts(texts) => texts.iter().map(String::len).sum(),
            Self::File(_, file) => file.len(),
            Self::Numbers(batch, _) => batch.row_size(),
            Self::Request(request) => request.body.len(),
        }
    }

    pub fn json(&self) -> Option<&str> {
        match self {
            Self::Json(text) => Some(text),
            Self::Request(request) => Some(&request.body),
            _ => None,
        }
    }

    /// As a body of its own, without the cells that are not the model's.
    pub fn body(&self, columns: Option<&Columns>) -> Bytes {
        match (self, columns) {
            (Self::Csv(row), Some(columns)) if !columns.takes_all_of(row) => {
                let cells = columns.inputs_of(row).into_iter();
                columns
                    .join(cells.map(|cell| if row.has_quotes() { cell } else { cell.trim() }))
                    .into()
            }
            (Self::Csv(row), _) => row.text.to_string().into(),
            (Self::Texts(texts), _) => texts.concat().into(),
            (Self::File(_, file), _) => file.clone(),
            _ => self.json().unwrap_or_default().to_owned().into(),
        }
    }

    pub fn into_item(self, columns: Option<&Columns>, takes_files: bool) -> Result<Item> {
        match (self, columns) {
            (Self::File(_, file), _) => Ok(Item::Media(Media::File(file))),
            (Self::Texts(texts), _) if !takes_files => {
                item_of(texts).ok_or_else(|| bad_input!("a line holds one text, or two"))
            }
            (Self::Csv(row), Some(columns)) => {
                images::from_bytes(columns.inputs_of(&row).join(",").into())
            }
            (other, _) => images::from_bytes(other.body(None)),
        }
    }
}

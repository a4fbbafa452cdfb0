//! Bodies to plain data, and back.

mod adapters;
mod array;
pub mod columns;
pub mod compression;
pub mod csv;
mod fields;
pub mod generation;
pub mod image;
mod json;
mod npy;
mod numbers;
pub mod records;
mod reply;
pub mod strings;
pub mod tasks;
#[cfg(test)]
mod tests;
pub mod v2;
mod write;

use bytes::Bytes;

pub use adapters::Group;
pub use fields::Fields;
pub use json::{Options, parse as parse_json};
pub use reply::{Heading, Whole};
pub use write::{column_names_of, predictions};

use crate::{
    error::{Error, Result},
    servable::{Form, Input, Request, Response, Servable, Values},
    tensor::Datatype,
    text,
};

/// The formats of a plain tensor body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    JsonLines,
    Csv,
    Npy,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::Json, Self::JsonLines, Self::Csv, Self::Npy];

    /// The usual media type, then others in use.
    pub fn media_types(self) -> &'static [&'static str] {
        match self {
            Self::Json => &["application/json", "text/json"],
            Self::JsonLines => &[
                "application/jsonlines",
                "application/jsonl",
                "application/x-jsonlines",
                "application/x-ndjson",
            ],
            Self::Csv => &["text/csv", "application/csv"],
            Self::Npy => &["application/x-npy"],
        }
    }

    pub fn media_type(self) -> &'static str {
        self.media_types()[0]
    }

    pub fn from_media_type(essence: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.media_types().contains(&essence))
    }

    pub fn from_extension(extension: &str) -> Option<Self> {
        match extension {
            "json" => Some(Self::Json),
            "jsonl" | "ndjson" => Some(Self::JsonLines),
            "csv" | "tsv" => Some(Self::Csv),
            "npy" => Some(Self::Npy),
            _ => None,
        }
    }

    /// The format of a body that came without one, where its first bytes leave no doubt.
    pub fn recognise(body: &[u8]) -> Option<Self> {
        if body.starts_with(npy::MAGIC) {
            return Some(Self::Npy);
        }
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
        matches!(text.first(), None | Some(b'[' | b'{')).then_some(Self::Json)
    }
}

/// What a decoder needs to know about the model.
#[derive(Clone, Copy)]
pub struct Hints<'a> {
    /// From an input's name and position to its datatype, if that is known.
    pub datatype_of: &'a dyn Fn(&str, usize) -> Option<Datatype>,
    pub csv_header: CsvHeader<'a>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CsvHeader<'a> {
    /// A first line with these cells is a header.
    pub names: Option<&'a [String]>,
    /// The caller says that the first line is a header.
    pub is_present: bool,
}

pub struct Decoded {
    pub request: Request,
    pub framing: Framing,
    pub options: Options,
}

/// What the reply must mirror.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Framing {
    pub json_lines: bool,
    pub csv_header: bool,
}

pub struct Encoded {
    pub body: Vec<u8>,
    /// How many numbers were sent as `null`.
    pub non_finite: u64,
}

pub fn decode(format: Format, body: &Bytes, hints: Hints<'_>) -> Result<Decoded> {
    if body.trim_ascii().is_empty() {
        return Err(Error::bad_input("the body is empty"));
    }
    match format {
        Format::Json => json::decode_document(&text::decode(body)?, hints),
        Format::JsonLines => json::decode_lines(&text::decode(body)?, hints),
        Format::Csv => csv::decode(&text::decode(body)?, hints),
        Format::Npy => Ok(Decoded::unnamed(Values::typed(npy::decode(body)?), Form::Arrays)),
    }
}

/// The same, with the datatypes that `model` is known to take.
pub fn decode_for(
    model: &dyn Servable,
    format: Format,
    body: &Bytes,
    csv_header: CsvHeader<'_>,
) -> Result<Decoded> {
    decode(
        format,
        body,
        Hints { datatype_of: &|name, position| model.datatype_of(name, position), csv_header },
    )
}

/// Whether `format` can hold this response.
pub fn can_encode(format: Format, response: &Response) -> bool {
    let is_scalar = matches!(&response.tensors[..], [tensor] if tensor.rows().is_none());
    match format {
        Format::Json | Format::JsonLines => true,
        Format::Csv => is_scalar || response.rows().is_some(),
        Format::Npy => response.tensors.len() == 1,
    }
}

/// Call [`can_encode`] first.
pub fn encode(format: Format, response: &Response, framing: Framing) -> Result<Encoded> {
    Ok(match format {
        Format::Json => write::json(response),
        Format::JsonLines => write::json_lines(response),
        Format::Csv => write::csv(response, framing.csv_header),
        Format::Npy => Encoded { body: npy::encode(&response.tensors[0])?, non_finite: 0 },
    })
}

impl Decoded {
    fn new(inputs: Vec<Input>, form: Form) -> Self {
        Self {
            request: Request { inputs, form },
            framing: Framing::default(),
            options: Options::default(),
        }
    }

    fn unnamed(values: Values, form: Form) -> Self {
        Self::new(vec![Input { name: String::new(), values }], form)
    }
}

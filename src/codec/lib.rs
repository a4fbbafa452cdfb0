//! Bodies to plain data, and back.

mod adapters;
mod array;
pub mod columns;
pub mod csv;
mod fields;
pub mod generation;
pub mod image;
mod json;
pub mod kserve;
pub mod media;
mod npy;
mod numbers;
pub mod openai;
pub mod records;
mod reply;
pub mod sagemaker;
pub mod tasks;
#[cfg(test)]
mod tests;
pub mod workflow;
mod write;

pub use adapters::Group;
use berth_core::{
    error::{Error, Result},
    format::Format,
    infer::{Form, Input, Request, Response, Values},
    tensor::Datatype,
    text,
};
use bytes::Bytes;
use columns::Columns;
pub use fields::Fields;
pub use json::{Options, parse as parse_json};
pub use reply::{Encoded, Heading};
pub use write::{column_names_of, predictions};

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

/// Reads a batch job's rows, each of which must get the answer that it would get alone. They are
/// CSV if they have `columns`. An error names no line, since a failed run is halved to find it.
pub fn decode_rows(
    rows: &[records::Input],
    columns: Option<&Columns>,
    datatype_of: workflow::DatatypeOf<'_>,
) -> Result<Decoded> {
    let hints = Hints { datatype_of, csv_header: CsvHeader::default() };
    let mut decoded = match columns {
        Some(columns) => records::decode_csv(rows, columns, hints)?,
        None => json::decode_records(rows.iter().map(|row| Ok((None, row.as_written()))), hints)?,
    };
    decoded.request.form = Form::SeparateRecords;
    Ok(decoded)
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

//! Tensors to and from a body in each format.

use berth_core::{
    bail,
    error::Result,
    format::Format,
    infer::{Form, Response, Values},
    memory::Permit,
    text,
};
use bytes::Bytes;

use crate::{Decoded, Encoded, Framing, Hints, csv, json, npy, write};

pub fn decode(format: Format, body: &Bytes, hints: Hints<'_>) -> Result<Decoded> {
    if body.trim_ascii().is_empty() {
        bail!("the body is empty");
    }
    match format {
        Format::Json => json::decode_document(&text::decode(body)?, hints),
        Format::JsonLines => json::decode_lines(&text::decode(body)?, hints),
        Format::Csv => csv::decode(&text::decode(body)?, hints),
        Format::Npy => Ok(Decoded::unnamed(Values::typed(npy::decode(body)?), Form::Arrays)),
    }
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
pub fn encode(
    format: Format,
    response: &Response,
    framing: Framing,
    memory: &Permit,
) -> Result<Encoded> {
    match format {
        Format::Json => write::json(response, memory),
        Format::JsonLines => write::json_lines(response, memory),
        Format::Csv => write::csv(response, framing.csv_header, memory),
        Format::Npy => {
            // Each number is widened to 64 bits, and the reply then takes the outputs' place.
            let size = response.size_in_bytes();
            let widened = response.tensors[0].elements().len() * size_of::<f64>();
            memory.charge(size.max(widened.saturating_sub(size)))?;
            npy::encode(&response.tensors[0]).map(Encoded::from)
        }
    }
}

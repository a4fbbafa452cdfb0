//! v2 bodies whose tensors have the datatype BYTES, and so hold text or images.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use super::{Fields, Heading, Whole, v2};
use crate::{
    error::{Error, Result, quoted},
    tensor::{Content, Named, check_string_count, element_count},
};

#[derive(Deserialize)]
struct Input {
    name: String,
    shape: Vec<usize>,
    datatype: String,
    #[serde(default)]
    parameters: Value,
    data: Option<Value>,
}

pub struct Strings {
    pub name: String,
    pub shape: Vec<usize>,
    pub elements: Vec<Bytes>,
}

impl Strings {
    pub fn texts(&self) -> Result<Vec<String>> {
        let text = |(index, element): (usize, &Bytes)| {
            String::from_utf8(element.to_vec()).map_err(|_| {
                Error::bad_input(format!(
                    "input {}: element {index} is not UTF-8",
                    quoted(&self.name)
                ))
            })
        };
        self.elements.iter().enumerate().map(text).collect()
    }
}

/// The inputs, and the body's other fields with every parameter among them. The caller's id goes
/// to `note_id` as soon as it is known.
pub fn read(
    body: &Bytes,
    json_length: Option<usize>,
    note_id: impl FnOnce(String),
) -> Result<(Vec<Strings>, Fields)> {
    let (json, mut binary) = v2::split(body, json_length)?;
    let mut fields = Fields::parse(&json)?;
    if let Some(id) = fields.take("id")? {
        note_id(id);
    }
    let (mut all, mut count) = (Vec::new(), 0);
    for mut input in fields.required::<Vec<Input>>("inputs")? {
        let size = input.parameters.as_object_mut().and_then(|own| own.remove("binary_data_size"));
        if input.parameters.is_object() {
            fields.add(input.parameters.take())?;
        }
        let elements = read_elements(&mut input, size.and_then(|size| size.as_u64()), &mut binary);
        let elements =
            elements.map_err(|error| error.at(format_args!("input {}", quoted(&input.name))))?;
        count += elements.len();
        check_string_count(count)?;
        all.push(Strings { name: input.name, shape: input.shape, elements });
    }
    v2::check_nothing_follows(&binary)?;
    fields.open("parameters")?;
    Ok((all, fields))
}

/// Binary ones are taken from the front of `binary`.
fn read_elements(
    input: &mut Input,
    binary_size: Option<u64>,
    binary: &mut Bytes,
) -> Result<Vec<Bytes>> {
    let Input { shape, datatype, data, .. } = input;
    if datatype != "BYTES" {
        return Err(Error::bad_input(format!(
            "it is {}, but the model takes BYTES",
            quoted(datatype)
        )));
    }
    let mut elements = Vec::new();
    match (data.take(), binary_size) {
        (Some(data), None) => flatten(data, &mut elements)?,
        (None, Some(size)) if size <= binary.len() as u64 => {
            if let Content::Strings { elements: own, .. } =
                Content::from_raw(datatype, Vec::new(), binary.split_to(size as usize))?
            {
                elements = own;
            }
        }
        _ => {
            return Err(Error::bad_input(
                "it needs either data, or a binary_data_size that the body holds",
            ));
        }
    }
    match element_count(shape)? {
        0 => Err(Error::bad_input("it is empty")),
        count if count != elements.len() => Err(Error::bad_input(format!(
            "shape {shape:?} holds {count} values, but it has {}",
            elements.len()
        ))),
        _ => Ok(elements),
    }
}

fn flatten(data: Value, elements: &mut Vec<Bytes>) -> Result<()> {
    match data {
        Value::String(text) => elements.push(text.into()),
        Value::Array(items) => items.into_iter().try_for_each(|item| flatten(item, elements))?,
        _ => return Err(Error::bad_input("BYTES data holds strings")),
    }
    Ok(())
}

/// Whether a v2 body has BYTES, and not numbers.
pub fn are_in(body: &[u8], json_length: Option<usize>) -> bool {
    memchr::memmem::find(&body[..json_length.unwrap_or(usize::MAX).min(body.len())], br#""BYTES""#)
        .is_some()
}

/// A whole reply with one output.
pub fn write(
    heading: &Heading,
    name: &str,
    shape: &[usize],
    texts: Vec<String>,
    wanted: &v2::Wanted,
) -> Result<Whole> {
    let content = Content::Strings {
        shape: shape.to_vec(),
        elements: texts.into_iter().map(Bytes::from).collect(),
    };
    Ok(v2::encode(heading, &[Named { name: name.to_owned(), content }], wanted)?.0)
}

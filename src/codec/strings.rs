//! v2 bodies whose tensors have the datatype BYTES, and so hold text or images.

use bytes::{Buf, Bytes};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Fields, Heading, Whole, v2};
use crate::{
    error::{Error, Result, quoted},
    tensor::element_count,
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
    let mut all = Vec::new();
    for mut input in fields.required::<Vec<Input>>("inputs")? {
        let size = input.parameters.as_object_mut().and_then(|own| own.remove("binary_data_size"));
        if input.parameters.is_object() {
            fields.add(input.parameters.take())?;
        }
        let elements = read_elements(&mut input, size.and_then(|size| size.as_u64()), &mut binary);
        let elements =
            elements.map_err(|error| error.at(format_args!("input {}", quoted(&input.name))))?;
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
            let mut own = binary.split_to(size as usize);
            while !own.is_empty() {
                let length = own
                    .try_get_u32_le()
                    .ok()
                    .map(|length| length as usize)
                    .filter(|&length| length <= own.len());
                let length = length.ok_or_else(|| {
                    Error::bad_input("an element's length passes its binary_data_size")
                })?;
                elements.push(own.split_to(length));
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

/// Whether the model's only output, `name`, is to be sent in binary.
pub fn wants_binary(fields: &mut Fields, name: &str) -> Result<bool> {
    let mut is_binary = fields.flag("binary_data_output")?;
    for output in fields.take::<Vec<Value>>("outputs")?.unwrap_or_default() {
        if output["name"] != name {
            let asked = quoted(output["name"].as_str().unwrap_or_default());
            return Err(Error::bad_input(format!(
                "there is no output {asked}; the model has {name}"
            )));
        }
        is_binary = output["parameters"]["binary_data"].as_bool().unwrap_or(is_binary);
    }
    Ok(is_binary)
}

/// A whole reply with one output.
pub fn write(
    heading: &Heading,
    name: &str,
    shape: &[usize],
    texts: Vec<String>,
    is_binary: bool,
) -> Whole {
    let (mut output, mut binary) =
        (json!({"name": name, "datatype": "BYTES", "shape": shape}), Vec::new());
    if is_binary {
        for text in texts {
            binary.extend((text.len() as u32).to_le_bytes());
            binary.extend(text.into_bytes());
        }
        output["parameters"] = json!({"binary_data_size": binary.len()});
    } else {
        output["data"] = texts.into();
    }
    let mut reply = heading.envelope();
    reply["outputs"] = json!([output]);
    let mut whole = Whole::from(reply);
    whole.json_length = is_binary.then_some(whole.body.len());
    whole.body.extend(binary);
    whole
}

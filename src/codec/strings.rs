//! v2 tensors of the datatype BYTES, which hold text.

use bytes::{Buf, Bytes};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    error::{Error, Result, quoted, shortened},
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

/// The texts and their shape. Binary ones are taken from the front of `binary`.
pub fn read(input: Value, binary: &mut Bytes) -> Result<(Vec<String>, Vec<usize>)> {
    let input: Input = serde_json::from_value(input)
        .map_err(|error| Error::bad_input(shortened(&error.to_string(), 200)).at("inputs"))?;
    let place = format!("input {}", quoted(&input.name));
    read_texts(input, binary).map_err(|error| error.at(place))
}

fn read_texts(input: Input, binary: &mut Bytes) -> Result<(Vec<String>, Vec<usize>)> {
    let Input { shape, datatype, parameters, data, .. } = input;
    if datatype != "BYTES" {
        return Err(Error::bad_input(format!(
            "it is {}, but the model takes BYTES",
            quoted(&datatype)
        )));
    }
    let mut texts = Vec::new();
    match (data, parameters["binary_data_size"].as_u64()) {
        (Some(data), None) => flatten(data, &mut texts)?,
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
                let text = String::from_utf8(own.split_to(length).into());
                texts.push(text.map_err(|_| {
                    Error::bad_input(format!("element {} is not UTF-8", texts.len()))
                })?);
            }
        }
        _ => {
            return Err(Error::bad_input(
                "it needs either data, or a binary_data_size that the body holds",
            ));
        }
    }
    match element_count(&shape)? {
        0 => Err(Error::bad_input("it is empty")),
        count if count != texts.len() => Err(Error::bad_input(format!(
            "shape {shape:?} holds {count} values, but it has {}",
            texts.len()
        ))),
        _ => Ok((texts, shape)),
    }
}

fn flatten(data: Value, texts: &mut Vec<String>) -> Result<()> {
    match data {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.into_iter().try_for_each(|item| flatten(item, texts))?,
        _ => return Err(Error::bad_input("BYTES data holds strings")),
    }
    Ok(())
}

/// An output's JSON, and the bytes that follow the reply's.
pub fn write(name: &str, shape: &[usize], texts: Vec<String>, is_binary: bool) -> (Value, Vec<u8>) {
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
    (output, binary)
}

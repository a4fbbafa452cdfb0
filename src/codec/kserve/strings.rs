//! v2 bodies whose tensors have the datatype BYTES, and so hold text or images.

use berth_core::{
    bad_input, bail,
    error::{Place, Result, quoted},
    tensor::{Content, Named, check_string_count, element_count, split_strings},
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use super::v2;
use crate::Fields;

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

pub struct StringRequest {
    pub inputs: Vec<Strings>,
    /// The request's other fields, with every parameter among them.
    pub fields: Fields,
    pub wanted: v2::Wanted,
}

impl From<Strings> for Named {
    fn from(Strings { name, shape, elements }: Strings) -> Self {
        Self { name, content: Content::Strings { shape, elements } }
    }
}

impl Strings {
    pub fn new(name: String, shape: Vec<usize>, elements: Vec<Bytes>) -> Result<Self> {
        match element_count(&shape)? {
            0 => Err(bad_input!("it is empty")),
            count if count != elements.len() => Err(bad_input!(
                "shape {shape:?} holds {count} values, but it has {}",
                elements.len()
            )),
            _ => Ok(Self { name, shape, elements }),
        }
    }

    pub fn check_datatype(datatype: &str) -> Result<()> {
        if datatype != "BYTES" {
            bail!("it is {}, but the model takes BYTES", quoted(datatype));
        }
        Ok(())
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        let text = |(index, element): (usize, &Bytes)| {
            String::from_utf8(element.to_vec()).map_err(|_| {
                bad_input!("input {}: element {index} is not UTF-8", quoted(&self.name))
            })
        };
        self.elements.iter().enumerate().map(text).collect()
    }
}

/// The caller's id goes to `note_id` as soon as it is known.
pub fn decode(
    body: &Bytes,
    json_length: Option<usize>,
    note_id: impl FnOnce(String),
) -> Result<StringRequest> {
    let (json, mut binary) = v2::split(body, json_length)?;
    let mut fields = Fields::parse(&json)?;
    if let Some(id) = fields.take("id")? {
        note_id(id);
    }
    let mut inputs = Vec::new();
    let mut count = 0;
    for mut input in fields.required::<Vec<Input>>("inputs")? {
        let size = input.parameters.as_object_mut().and_then(|all| all.remove("binary_data_size"));
        if input.parameters.is_object() {
            fields.add(input.parameters.take())?;
        }
        let place = Place::Input(input.name.clone());
        let strings = read_strings(input, size.and_then(|size| size.as_u64()), &mut binary);
        count += inputs.push_mut(strings.map_err(|error| error.at(place))?).elements.len();
        check_string_count(count)?;
    }
    v2::check_nothing_follows(&binary)?;
    fields.open("parameters")?;
    Ok(StringRequest { inputs, wanted: v2::Wanted::take(&mut fields)?, fields })
}

/// Binary ones are taken from the front of `binary`.
fn read_strings(input: Input, binary_size: Option<u64>, binary: &mut Bytes) -> Result<Strings> {
    Strings::check_datatype(&input.datatype)?;
    let mut elements = Vec::new();
    match (input.data, binary_size) {
        (Some(data), None) => flatten(data, &mut elements)?,
        (None, Some(size)) if size <= binary.len() as u64 => {
            elements = split_strings(binary.split_to(size as usize))?
        }
        _ => bail!("it needs either data, or a binary_data_size that the body holds"),
    }
    Strings::new(input.name, input.shape, elements)
}

fn flatten(data: Value, elements: &mut Vec<Bytes>) -> Result<()> {
    match data {
        Value::String(text) => elements.push(text.into()),
        Value::Array(items) => items.into_iter().try_for_each(|item| flatten(item, elements))?,
        _ => bail!("BYTES data holds strings"),
    }
    Ok(())
}

/// Whether a v2 body has BYTES, and not numbers.
pub fn are_in(body: &[u8], json_length: Option<usize>) -> bool {
    memchr::memmem::find(&body[..json_length.unwrap_or(usize::MAX).min(body.len())], br#""BYTES""#)
        .is_some()
}

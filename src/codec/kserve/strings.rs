//! v2 bodies whose tensors have the datatype BYTES, and so hold text or images.

use berth_core::{
    bad_input, bail,
    error::{Place, Result, quoted},
    tensor::{Content, HostTensor, Named, check_string_count, element_count, split_strings},
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use super::{v2, wanted::Wanted};
use crate::Fields;

#[derive(Deserialize)]
struct Input {
    name: String,
    shape: Vec<i64>,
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

pub struct StringRequest<T = Strings> {
    pub inputs: Vec<T>,
    /// The request's other fields, with every parameter among them.
    pub fields: Fields,
    pub wanted: Wanted,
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

    /// An output with one axis.
    pub fn flat_output(name: &str, elements: Vec<Bytes>) -> Named {
        Self { name: name.into(), shape: vec![elements.len()], elements }.into()
    }

    /// TorchServe's clients leave the one size open.
    pub fn of_stated(name: String, shape: &[i64], elements: Vec<Bytes>) -> Result<Self> {
        let shape = if shape == [-1] { vec![elements.len()] } else { v2::shape_of(shape)? };
        Self::new(name, shape, elements)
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
    decode_with(body, json_length, note_id, read_strings)
}

/// For users' own code, which may take strings and numbers together.
pub fn decode_mixed(
    body: &Bytes,
    json_length: Option<usize>,
    note_id: impl FnOnce(String),
) -> Result<StringRequest<Named>> {
    decode_with(body, json_length, note_id, |input, binary_size, binary| {
        if input.datatype == "BYTES" {
            return read_strings(input, binary_size, binary)
                .map(|(strings, count)| (strings.into(), count));
        }
        let datatype = input.datatype.parse()?;
        let shape = v2::shape_of(&input.shape)?;
        let tensor = match Source::of(input.data, binary_size, binary)? {
            Source::Json(data) => v2::read_numbers(&data.to_string(), datatype, shape)?,
            Source::Binary(raw) => HostTensor::new(datatype, shape, raw)?,
        };
        Ok((Named { name: input.name, content: Content::Numbers(tensor) }, 1))
    })
}

/// It also returns how many strings the input has.
type ReadInput<T> = fn(Input, Option<u64>, &mut Bytes) -> Result<(T, usize)>;

fn decode_with<T>(
    body: &Bytes,
    json_length: Option<usize>,
    note_id: impl FnOnce(String),
    read: ReadInput<T>,
) -> Result<StringRequest<T>> {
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
        let read = read(input, size.and_then(|size| size.as_u64()), &mut binary);
        let (input, strings) = read.map_err(|error| error.at(place))?;
        inputs.push(input);
        count += strings;
        check_string_count(count)?;
    }
    v2::check_nothing_follows(&binary)?;
    fields.open("parameters")?;
    Ok(StringRequest { inputs, wanted: Wanted::take(&mut fields)?, fields })
}

enum Source {
    Json(Value),
    Binary(Bytes),
}

impl Source {
    /// A binary one is taken from the front of `binary`.
    fn of(data: Option<Value>, binary_size: Option<u64>, binary: &mut Bytes) -> Result<Self> {
        match (data, binary_size) {
            (Some(data), None) => Ok(Self::Json(data)),
            (None, Some(size)) if size <= binary.len() as u64 => {
                Ok(Self::Binary(binary.split_to(size as usize)))
            }
            _ => bail!("it needs either data, or a binary_data_size that the body holds"),
        }
    }
}

fn read_strings(
    input: Input,
    binary_size: Option<u64>,
    binary: &mut Bytes,
) -> Result<(Strings, usize)> {
    Strings::check_datatype(&input.datatype)?;
    let mut elements = Vec::new();
    match Source::of(input.data, binary_size, binary)? {
        Source::Json(data) => flatten(data, &mut elements)?,
        Source::Binary(raw) => elements = split_strings(raw)?,
    }
    let count = elements.len();
    Ok((Strings::of_stated(input.name, &input.shape, elements)?, count))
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
    #[derive(Deserialize)]
    struct Body {
        inputs: Vec<Typed>,
    }
    #[derive(Deserialize)]
    struct Typed {
        datatype: String,
    }
    let json = &body[..json_length.unwrap_or(usize::MAX).min(body.len())];
    // The word may also be an id or a name.
    let has_none = |Body { inputs }| inputs.iter().all(|input| input.datatype != "BYTES");
    memchr::memmem::find(json, br#""BYTES""#).is_some()
        && !serde_json::from_slice(json).is_ok_and(has_none)
}

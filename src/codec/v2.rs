//! Open Inference Protocol bodies over REST, with the binary tensor extension.

use std::{collections::BTreeMap, sync::Once};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Encoded, array,
    json::{MAX_INPUTS, parse},
    numbers::Numbers,
    write::Writer,
};
use crate::{
    error::{Error, Result, listed, quoted},
    servable::{Form, Input, Request, Response, Values},
    tensor::{Datatype, HostTensor, TensorSpec, element_count},
    text,
};

#[derive(Deserialize)]
struct Body<'a> {
    id: Option<String>,
    #[serde(borrow)]
    parameters: Option<Parameters<'a>>,
    #[serde(borrow)]
    inputs: Vec<BodyInput<'a>>,
    #[serde(borrow)]
    outputs: Option<Vec<BodyOutput<'a>>>,
}

#[derive(Deserialize)]
struct BodyInput<'a> {
    name: String,
    shape: Vec<i64>,
    datatype: String,
    #[serde(borrow)]
    parameters: Option<Parameters<'a>>,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct BodyOutput<'a> {
    name: String,
    #[serde(borrow)]
    parameters: Option<Parameters<'a>>,
}

#[derive(Deserialize, Default)]
struct Parameters<'a>(#[serde(borrow)] BTreeMap<String, &'a RawValue>);

impl<'a> Parameters<'a> {
    fn take<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(|value| parse::<Option<T>>(value.get()));
        Ok(value.transpose().map_err(|error| error.at(format_args!("parameter {name}")))?.flatten())
    }

    /// Refuses what is left if it would have changed the answer, and warns of the rest once.
    fn finish(self) -> Result<()> {
        static WARNING: Once = Once::new();
        for name in self.0.keys() {
            if ["classification", "sequence_id", "shared_memory_region"].contains(&name.as_str()) {
                return Err(Error::bad_input(format!("the parameter {name} is not supported")));
            }
            WARNING.call_once(|| {
                tracing::warn!(
                    parameter = quoted(name),
                    "v2 parameters that berth does not know have no effect"
                )
            });
        }
        Ok(())
    }
}

pub struct Decoded {
    pub request: Request,
    pub adapter: Option<String>,
    pub wanted: Wanted,
}

/// Which outputs the caller asked for, and whether in binary.
pub struct Wanted {
    /// Empty for all of them.
    outputs: Vec<(String, bool)>,
    binary: bool,
}

impl Wanted {
    pub(super) fn all(binary: bool) -> Self {
        Self { outputs: Vec::new(), binary }
    }
}

/// `json_length` is the `Inference-Header-Content-Length` header. The caller's id goes to
/// `note_id` as soon as it is known, so that it can be logged with any later error.
pub fn decode(
    body: &Bytes,
    json_length: Option<usize>,
    note_id: impl FnOnce(String),
) -> Result<Decoded> {
    let (json, mut binary) = split(body, json_length)?;
    let json = text::decode(&json)?;
    let Body { id, parameters, inputs, outputs } = parse(&json)?;
    if let Some(id) = id {
        note_id(id);
    }
    let outputs = outputs.unwrap_or_default();
    check_counts(inputs.len(), outputs.len())?;

    let mut parameters = parameters.unwrap_or_default();
    let adapter = parameters.take::<String>("adapter")?.filter(|name| !name.is_empty());
    let mut wanted = Wanted::all(parameters.take("binary_data_output")?.unwrap_or(false));
    parameters.finish()?;
    for BodyOutput { name, parameters } in outputs {
        if wanted.outputs.iter().any(|(earlier, _)| *earlier == name) {
            return Err(Error::bad_input(format!("output {} is asked for twice", quoted(&name))));
        }
        let mut parameters = parameters.unwrap_or_default();
        wanted.outputs.push((name, parameters.take("binary_data")?.unwrap_or(wanted.binary)));
        parameters.finish()?;
    }

    let read = |mut input: BodyInput<'_>| match read_tensor(&mut input, &mut binary) {
        Ok(tensor) => Ok(Input { name: input.name, values: Values::typed(tensor) }),
        Err(error) => Err(error.at(format_args!("input {}", quoted(&input.name)))),
    };
    let inputs = inputs.into_iter().map(read).collect::<Result<_>>()?;
    check_nothing_follows(&binary)?;
    Ok(Decoded { request: Request { inputs, form: Form::Shaped }, adapter, wanted })
}

pub fn check_counts(inputs: usize, outputs: usize) -> Result<()> {
    let too_many = || {
        Error::bad_input(format!("a request names at most {MAX_INPUTS} inputs and as many outputs"))
    };
    (inputs.max(outputs) <= MAX_INPUTS).then_some(()).ok_or_else(too_many)
}

/// The JSON, and the binary tensors after it.
pub(super) fn split(body: &Bytes, json_length: Option<usize>) -> Result<(Bytes, Bytes)> {
    let (json_length, length) = (json_length.unwrap_or(body.len()), body.len());
    if json_length > length {
        return Err(Error::bad_input(format!(
            "Inference-Header-Content-Length is {json_length}, but the body has {length} bytes"
        )));
    }
    Ok((body.slice(..json_length), body.slice(json_length..)))
}

pub(super) fn check_nothing_follows(binary: &Bytes) -> Result<()> {
    match binary.len() {
        0 => Ok(()),
        left => Err(Error::bad_input(format!("{left} bytes follow the last binary input"))),
    }
}

fn read_tensor(input: &mut BodyInput<'_>, binary: &mut Bytes) -> Result<HostTensor> {
    let datatype: Datatype = input.datatype.parse()?;
    let shape: Vec<usize> =
        (input.shape.iter().map(|&size| size.try_into()).collect::<Result<_, _>>())
            .map_err(|_| Error::bad_input("its shape has a negative size; give the real one"))?;
    let count = element_count(&shape)?;
    let mut parameters = input.parameters.take().unwrap_or_default();
    let binary_size = parameters.take::<usize>("binary_data_size")?;
    parameters.finish()?;
    match (input.data, binary_size) {
        (Some(data), None) => {
            let mut numbers = Numbers::new(Some(datatype));
            let nesting = array::read_all(data.get(), &mut numbers)?;
            if numbers.len() != count {
                return Err(Error::bad_input(format!(
                    "shape {shape:?} holds {count} values, but data has {}",
                    numbers.len()
                )));
            }
            if nesting.len() == shape.len() && nesting != shape {
                return Err(Error::bad_input(format!(
                    "its shape is {shape:?}, but data is nested as {nesting:?}"
                )));
            }
            Ok(numbers.finish(shape)?.tensor)
        }
        (None, Some(size)) if size <= binary.len() => {
            HostTensor::new(datatype, shape, binary.split_to(size))
        }
        (None, Some(size)) => Err(Error::bad_input(format!(
            "binary_data_size is {size}, but {} bytes are left after the JSON that Inference-Header-Content-Length measures",
            binary.len()
        ))),
        _ => Err(Error::bad_input(
            "it needs either data or the parameter binary_data_size, and not both",
        )),
    }
}

/// A body with no JSON at all: one row of the model's only input.
pub fn decode_raw(body: Bytes, inputs: &[TensorSpec]) -> Result<Decoded> {
    let needs = "a raw binary request needs a model with one known input (see --inputs), whose rows have at most one axis of unknown size";
    let [TensorSpec { name, datatype, shape }] = inputs else {
        return Err(Error::bad_input(needs));
    };
    let mut shape = shape.clone();
    if let [rows @ -1, _, ..] = &mut shape[..] {
        *rows = 1;
    }
    if shape.iter().filter(|&&size| size < 0).count() > 1 {
        return Err(Error::bad_input(needs));
    }
    let known: usize = shape.iter().map(|size| size.unsigned_abs() as usize).product();
    let unknown = body.len() / (known * datatype.size()).max(1);
    let shape = shape.into_iter().map(|size| size.try_into().unwrap_or(unknown)).collect();
    let values = Values::typed(HostTensor::new(*datatype, shape, body)?);
    let request =
        Request { inputs: vec![Input { name: name.clone(), values }], form: Form::Shaped };
    Ok(Decoded { request, adapter: None, wanted: Wanted::all(true) })
}

pub struct Heading<'a> {
    pub model_name: &'a str,
    pub model_version: Option<&'a str>,
    pub id: &'a str,
}

/// Also returns the length of the JSON, when binary tensors follow it.
pub fn encode(
    heading: &Heading<'_>,
    response: &Response,
    wanted: &Wanted,
) -> Result<(Encoded, Option<usize>)> {
    let names = response.names();
    let mut outputs = Vec::new();
    if wanted.outputs.is_empty() {
        outputs.extend(
            names.iter().zip(&response.tensors).map(|(name, tensor)| (name, tensor, wanted.binary)),
        );
    }
    for (name, binary) in &wanted.outputs {
        let index = names.iter().position(|known| known == name).ok_or_else(|| {
            Error::bad_input(format!(
                "there is no output {}; the model has {}",
                quoted(name),
                listed(&names)
            ))
        })?;
        outputs.push((name, &response.tensors[index], *binary));
    }

    let mut writer = Writer::for_response(response);
    writer.text(r#"{"model_name":"#);
    writer.string(heading.model_name);
    if let Some(version) = heading.model_version {
        writer.text(r#","model_version":"#);
        writer.string(version);
    }
    writer.text(r#","id":"#);
    writer.string(heading.id);
    writer.text(r#","outputs":"#);
    writer.array(&outputs, |writer, (name, tensor, binary)| {
        writer.text(r#"{"name":"#);
        writer.string(name);
        writer.text(&format!(r#","datatype":"{}","shape":"#, tensor.datatype()));
        writer.array(tensor.shape(), |writer, size| writer.text(itoa::Buffer::new().format(*size)));
        if *binary {
            writer
                .text(&format!(r#","parameters":{{"binary_data_size":{}}}"#, tensor.data().len()));
        } else {
            writer.text(r#","data":"#);
            writer.flat(tensor);
        }
        writer.text("}");
    });
    writer.text("}");

    let mut encoded = writer.finish();
    outputs.retain(|(.., binary)| *binary);
    let json_length = (!outputs.is_empty()).then_some(encoded.body.len());
    outputs.iter().for_each(|(_, tensor, _)| encoded.body.extend_from_slice(tensor.data()));
    Ok((encoded, json_length))
}

//! Open Inference Protocol bodies over REST, with the binary tensor extension.

use std::collections::BTreeMap;

use berth_core::{
    bad_input, bail,
    error::{Error, Place, Result},
    infer::{Form, Input, Request, Values},
    tensor::{Content, Datatype, HostTensor, Named, TensorSpec, element_count},
    text,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    unread::pass_over,
    wanted::{Wanted, check_counts},
};
use crate::{
    Encoded, Heading, array, json_text::parse, non_finite::Masked, numbers::Numbers, writer::Writer,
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
        let Some(value) = self.0.remove(name) else { return Ok(None) };
        parse(value.get()).map_err(|error| error.at(Place::Named(format!("parameter {name}"))))
    }

    fn finish(self) -> Result<()> {
        pass_over(self.0.keys())
    }
}

pub struct TensorRequest {
    pub request: Request,
    pub adapter: Option<String>,
    pub wanted: Wanted,
}

/// `json_length` is the `Inference-Header-Content-Length` header. The caller's id goes to
/// `note_id` as soon as it is known, so that it can be logged with any later error.
pub fn decode(
    body: &Bytes,
    json_length: Option<usize>,
    note_id: impl FnOnce(String),
) -> Result<TensorRequest> {
    let (json, mut binary) = split(body, json_length)?;
    let json = text::decode(&json)?;
    let masked = Masked::of(&json);
    let Body { id, parameters, inputs, outputs } = parse(&masked.text)?;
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
        let mut parameters = parameters.unwrap_or_default();
        wanted.add(name, parameters.take("binary_data")?, parameters.take("classification")?)?;
        parameters.finish()?;
    }

    let read = |mut input: BodyInput<'_>| match read_tensor(&mut input, &masked, &mut binary) {
        Ok(tensor) => Ok(Input { name: input.name, values: Values::typed(tensor) }),
        Err(error) => Err(error.at(Place::Input(input.name.to_owned()))),
    };
    let inputs = inputs.into_iter().map(read).collect::<Result<_>>()?;
    check_nothing_follows(&binary)?;
    Ok(TensorRequest { request: Request { inputs, form: Form::Shaped }, adapter, wanted })
}

/// The JSON, and the binary tensors after it.
pub(crate) fn split(body: &Bytes, json_length: Option<usize>) -> Result<(Bytes, Bytes)> {
    let length = body.len();
    let json_length = json_length.unwrap_or(length);
    if json_length > length {
        bail!("Inference-Header-Content-Length is {json_length}, but the body has {length} bytes");
    }
    Ok((body.slice(..json_length), body.slice(json_length..)))
}

pub(crate) fn check_nothing_follows(binary: &Bytes) -> Result<()> {
    match binary.len() {
        0 => Ok(()),
        left => Err(bad_input!("{left} bytes follow the last binary input")),
    }
}

pub fn shape_of(sizes: &[i64]) -> Result<Vec<usize>> {
    let shape: Result<_, _> = sizes.iter().map(|&size| size.try_into()).collect();
    shape.map_err(|_| bad_input!("its shape has a negative size; give the real one"))
}

fn read_tensor(
    input: &mut BodyInput<'_>,
    masked: &Masked<'_>,
    binary: &mut Bytes,
) -> Result<HostTensor> {
    let datatype: Datatype = input.datatype.parse()?;
    let shape = shape_of(&input.shape)?;
    element_count(&shape)?;
    let mut parameters = input.parameters.take().unwrap_or_default();
    let binary_size = parameters.take::<usize>("binary_data_size")?;
    parameters.finish()?;
    match (input.data, binary_size) {
        (Some(data), None) => read_numbers(masked.unmask(data.get()), datatype, shape),
        (None, Some(size)) if size <= binary.len() => {
            HostTensor::new(datatype, shape, binary.split_to(size))
        }
        (None, Some(size)) => Err(bad_input!(
            "binary_data_size is {size}, but {} bytes are left after the JSON that Inference-Header-Content-Length measures",
            binary.len()
        )),
        _ => {
            Err(bad_input!("it needs either data or the parameter binary_data_size, and not both"))
        }
    }
}

pub(crate) fn read_numbers(
    json: &str,
    datatype: Datatype,
    shape: Vec<usize>,
) -> Result<HostTensor> {
    let count = element_count(&shape)?;
    let mut numbers = Numbers::new(Some(datatype)).with_null_as_nan();
    let nesting = array::read_all(json, &mut numbers)?;
    if numbers.len() != count {
        bail!("shape {shape:?} holds {count} values, but data has {}", numbers.len());
    }
    if nesting.len() == shape.len() && nesting != shape {
        bail!("its shape is {shape:?}, but data is nested as {nesting:?}");
    }
    Ok(numbers.finish(shape)?.tensor)
}

/// A body with no JSON at all: one row of the model's only input.
pub fn decode_raw(body: Bytes, inputs: &[TensorSpec]) -> Result<TensorRequest> {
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
    Ok(TensorRequest { request, adapter: None, wanted: Wanted::all(true) })
}

/// Also returns the length of the JSON, if binary tensors follow it.
pub fn encode(
    heading: &Heading,
    all: &[Named],
    wanted: &Wanted,
) -> Result<(Encoded, Option<usize>)> {
    let outputs = wanted.choose(all)?;
    let mut writer = Writer::new(&heading.memory);
    let mut raw = Vec::new();
    writer.text(r#"{"model_name":"#);
    writer.json(&heading.model);
    if let Some(version) = &heading.version {
        writer.text(r#","model_version":"#);
        writer.json(version);
    }
    writer.text(r#","id":"#);
    writer.json(&heading.id);
    writer.text(r#","outputs":"#);
    writer.array(outputs, |writer, (Named { name, content }, binary)| {
        writer.text(r#"{"name":"#);
        writer.json(name);
        writer.text(&format!(r#","datatype":"{}","shape":"#, content.datatype_name()));
        writer.json(content.shape());
        if binary {
            let size = raw.push_mut(content.to_raw()).len();
            writer.text(&format!(r#","parameters":{{"binary_data_size":{size}}}"#));
        } else {
            writer.text(r#","data":"#);
            match content {
                Content::Numbers(tensor) => writer.flat(tensor),
                Content::Strings { elements, .. } => writer.array(elements, |writer, element| {
                    writer.json(String::from_utf8_lossy(element))
                }),
            }
        }
        writer.text("}");
    });
    writer.text("}");

    let json_length = (!raw.is_empty()).then_some(writer.length());
    raw.iter().for_each(|part| writer.bytes(part));
    Ok((writer.finish()?, json_length))
}

//! Open Inference Protocol bodies over REST, with the binary tensor extension.

use std::{collections::BTreeMap, sync::Once};

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    Encoded, Fields, Heading, Whole, array,
    json::{MAX_INPUTS, parse},
    numbers::Numbers,
    strings::{self, Strings},
    write::Writer,
};
use crate::{
    error::{Error, Result, listed, quoted},
    servable::{Form, Input, Request, Values},
    tensor::{Content, Datatype, HostTensor, Named, TensorSpec, element_count},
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
    fn all(binary: bool) -> Self {
        Self { outputs: Vec::new(), binary }
    }

    /// From a body that has been read as fields. If the model's `sole` output is known, no other
    /// can be named.
    pub(super) fn take(fields: &mut Fields, sole: Option<&str>) -> Result<Self> {
        let mut wanted = Self::all(fields.flag("binary_data_output")?);
        for output in fields.take::<Vec<Value>>("outputs")?.unwrap_or_default() {
            let name = output["name"].as_str().unwrap_or_default();
            if let Some(sole) = sole.filter(|&sole| sole != name) {
                return Err(no_output(name, [sole]));
            }
            wanted.add(name.to_owned(), output["parameters"]["binary_data"].as_bool())?;
        }
        Ok(wanted)
    }

    fn add(&mut self, name: String, is_binary: Option<bool>) -> Result<()> {
        check_counts(0, self.outputs.len() + 1)?;
        if self.outputs.iter().any(|(earlier, _)| *earlier == name) {
            return Err(Error::bad_input(format!("output {} is asked for twice", quoted(&name))));
        }
        self.outputs.push((name, is_binary.unwrap_or(self.binary)));
        Ok(())
    }
}

fn no_output<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    Error::bad_input(format!(
        "there is no output {}; the model has {}",
        quoted(name),
        listed(known)
    ))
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
        let mut parameters = parameters.unwrap_or_default();
        wanted.add(name, parameters.take("binary_data")?)?;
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

/// The tensors, or the strings, of a request that a handler script will read.
pub fn decode_any(
    body: &Bytes,
    json_length: Option<usize>,
    note_id: impl FnOnce(String),
) -> Result<(Vec<Named>, Fields, Wanted)> {
    if strings::are_in(body, json_length) {
        let (inputs, mut fields) = strings::read(body, json_length, note_id)?;
        let named = |Strings { name, shape, elements }| Named {
            name,
            content: Content::Strings { shape, elements },
        };
        let wanted = Wanted::take(&mut fields, None)?;
        return Ok((inputs.into_iter().map(named).collect(), fields, wanted));
    }
    let Decoded { request, adapter, wanted } = decode(body, json_length, note_id)?;
    let named = |Input { name, values }| Named { name, content: Content::Numbers(values.tensor) };
    Ok((
        request.inputs.into_iter().map(named).collect(),
        Fields::of(json!({"adapter": adapter}))?,
        wanted,
    ))
}

/// Also returns how many numbers were sent as `null`.
pub fn encode(heading: &Heading, all: &[Named], wanted: &Wanted) -> Result<(Whole, u64)> {
    let mut outputs = Vec::new();
    if wanted.outputs.is_empty() {
        outputs.extend(all.iter().map(|output| (output, wanted.binary)));
    }
    for (name, binary) in &wanted.outputs {
        let output = all.iter().find(|known| known.name == *name);
        outputs.push((
            output.ok_or_else(|| no_output(name, all.iter().map(|known| &known.name[..])))?,
            *binary,
        ));
    }

    let (mut writer, mut raw) = (Writer::default(), Vec::new());
    writer.text(r#"{"model_name":"#);
    writer.string(&heading.model);
    if let Some(version) = &heading.version {
        writer.text(r#","model_version":"#);
        writer.string(version);
    }
    writer.text(r#","id":"#);
    writer.string(&heading.id);
    writer.text(r#","outputs":"#);
    writer.array(outputs, |writer, (Named { name, content }, binary)| {
        writer.text(r#"{"name":"#);
        writer.string(name);
        writer.text(&format!(r#","datatype":"{}","shape":"#, content.datatype_name()));
        writer.json(content.shape());
        if binary {
            writer.text(&format!(
                r#","parameters":{{"binary_data_size":{}}}"#,
                raw.push_mut(content.to_raw()).len()
            ));
        } else {
            writer.text(r#","data":"#);
            match content {
                Content::Numbers(tensor) => writer.flat(tensor),
                Content::Strings { elements, .. } => writer.array(elements, |writer, element| {
                    writer.string(&String::from_utf8_lossy(element))
                }),
            }
        }
        writer.text("}");
    });
    writer.text("}");

    let Encoded { mut body, non_finite } = writer.finish();
    let json_length = (!raw.is_empty()).then_some(body.len());
    raw.iter().for_each(|part| body.extend_from_slice(part));
    Ok((Whole { body, json_length }, non_finite))
}

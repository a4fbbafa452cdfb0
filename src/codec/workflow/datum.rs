//! What travels along an edge. It keeps the form that it was made in until a step needs another.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use berth_core::{
    bad_input,
    error::{Error, Kind, Result, quoted, some_of},
    format::Format,
    infer::{Input, Layout, Response, Values},
    memory::Permit,
    tensor::{Content, Datatype, Element, HostTensor, Named},
    text,
};
use bytes::Bytes;
use serde_json::{Map, Value};

use crate::{CsvHeader, Hints, decoded::DatatypeOf};

#[derive(Clone)]
pub enum Datum {
    /// With the size of its text, roughly.
    Json(Arc<Value>, usize),
    Tensor(Values),
    /// Numbers from a task, which read as the JSON array that a caller would get.
    Array(HostTensor),
    /// A body that only its reader can make sense of, with its content type.
    File(String, Bytes),
    List(Vec<Datum>),
    Map(Vec<(String, Datum)>),
    /// From a step that did not run. Every part of it is the same.
    Skipped,
}

fn text_size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_size).sum(),
        Value::Object(entries) => {
            entries.iter().map(|(key, item)| key.len() + text_size(item)).sum()
        }
        _ => 8,
    }
}

impl Datum {
    pub fn object<'a>(entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Map(entries.into_iter().map(|(key, item)| (key.to_owned(), item)).collect())
    }

    pub fn json(value: impl Into<Value>) -> Self {
        let value = value.into();
        let size = text_size(&value);
        Self::Json(Arc::new(value), size)
    }

    /// `content_type` may be empty.
    pub fn of_body(content_type: &str, body: Bytes) -> Result<Self> {
        let essence = content_type.split(';').next().unwrap_or_default().trim().to_lowercase();
        let is_untyped = ["", "application/octet-stream", "application/x-www-form-urlencoded"]
            .contains(&&essence[..]);
        let recognised = || Format::recognise(&body).filter(|_| is_untyped);
        let format = Format::from_media_type(&essence).or_else(recognised);
        Ok(match format {
            Some(Format::Json | Format::JsonLines) => {
                Self::json(crate::parse_json::<Value>(&text::decode(&body)?)?)
            }
            Some(Format::Npy) => Self::of_inputs(decode(Format::Npy, &body, &|_, _| None)?),
            Some(Format::Csv) => Self::File(Format::Csv.media_type().into(), body),
            None if essence == "text/plain" => {
                Self::File(essence, text::decode(&body)?.into_owned().into())
            }
            None => Self::File(content_type.to_owned(), body),
        })
    }

    /// One element of a BYTES input, which has no type.
    pub fn of_element(element: Bytes) -> Self {
        match str::from_utf8(&element) {
            Ok(text) if text.trim_start().starts_with(['[', '{']) => {
                Self::json(serde_json::from_str::<Value>(text).unwrap_or_else(|_| text.into()))
            }
            Ok(text) => Self::json(text),
            Err(_) => Self::File("application/octet-stream".into(), element),
        }
    }

    pub fn of_inputs(mut inputs: Vec<Input>) -> Self {
        match &inputs[..] {
            [only] if only.name.is_empty() => Self::Tensor(inputs.remove(0).values),
            _ => Self::Map(
                inputs.into_iter().map(|input| (input.name, Self::Tensor(input.values))).collect(),
            ),
        }
    }

    pub fn of_response(response: &Response) -> Self {
        Self::nested(&response.layout, &|index| {
            Self::Tensor(Values::typed(response.tensors[index].clone()))
        })
    }

    pub fn of_named(outputs: Vec<Named>) -> Self {
        let entry = |Named { name, content }| match content {
            Content::Numbers(tensor) => Some((name, Self::Tensor(Values::typed(tensor)))),
            Content::Strings { .. } => None,
        };
        Self::Map(outputs.into_iter().filter_map(entry).collect())
    }

    /// From a task's answer, whose tensors each have one row.
    pub(crate) fn of_row(response: &Response) -> Self {
        Self::nested(&response.layout, &|index| Self::Array(response.tensors[index].row(0)))
    }

    fn nested(layout: &Layout, tensor: &dyn Fn(usize) -> Self) -> Self {
        match layout {
            Layout::Nothing => Self::Skipped,
            Layout::Tensor(index) => tensor(*index),
            Layout::List(items) => {
                Self::List(items.iter().map(|item| Self::nested(item, tensor)).collect())
            }
            Layout::Dict(entries) => Self::object(
                entries.iter().map(|(key, item)| (&key[..], Self::nested(item, tensor))),
            ),
        }
    }

    /// A task's reply as the one value that later steps read: an array if it can be, and else JSON.
    pub fn merged(self) -> Result<Self> {
        let as_row = |item: &Self| match item {
            Self::Array(array) => array.reshaped([&[1], array.shape()].concat()).ok(),
            _ => None,
        };
        let rows: Option<Vec<_>> = match &self {
            Self::Array(_) => return Ok(self),
            Self::List(items) => items.iter().map(as_row).collect(),
            _ => None,
        };
        match rows.and_then(|rows| HostTensor::join(&Vec::from_iter(&rows))) {
            Some(array) => Ok(Self::Array(array)),
            None => self.to_json().map(Self::json),
        }
    }

    /// Makes this the value of `field`, unless it has fields of its own. A sole tensor takes any name.
    pub fn into_field(self, field: &str) -> Self {
        let value = match self {
            Self::Map(mut entries) if entries.len() == 1 => entries.remove(0).1,
            Self::Map(_) => return self,
            Self::Json(ref value, _) if value.is_object() || value[0].get(field).is_some() => {
                return self;
            }
            Self::File(kind, text) if kind == "text/plain" => {
                Self::json(String::from_utf8_lossy(&text))
            }
            other => other,
        };
        Self::Map(vec![(field.to_owned(), value)])
    }

    /// As a body with these parameters would be. A bare value goes under `field`.
    pub fn with_parameters(self, parameters: &Map<String, Value>, field: &str) -> Result<Self> {
        if parameters.is_empty() {
            return Ok(self);
        }
        let mut body = self.into_field(field).to_json()?;
        if let Some(fields) = body.as_object_mut() {
            fields.entry("parameters").or_insert_with(|| parameters.clone().into());
        }
        Ok(Self::json(body))
    }

    /// About how many bytes converting it goes through.
    pub fn size(&self) -> usize {
        match self {
            Self::Json(_, size) => *size,
            Self::Tensor(values) => values.tensor.data().len(),
            Self::Array(array) => array.data().len(),
            Self::File(_, body) => body.len(),
            Self::List(items) => items.iter().map(Self::size).sum(),
            Self::Map(entries) => entries.iter().map(|(_, item)| item.size()).sum(),
            Self::Skipped => 0,
        }
    }

    /// About the memory that it holds, or else would as JSON values.
    pub fn cost(&self, as_json: bool) -> usize {
        fn of_value(value: &Value) -> usize {
            size_of::<Value>()
                + match value {
                    Value::String(text) => text.len(),
                    Value::Array(items) => items.iter().map(of_value).sum(),
                    Value::Object(entries) => {
                        entries.iter().map(|(key, item)| 128 + key.len() + of_value(item)).sum()
                    }
                    _ => 0,
                }
        }
        match self {
            Self::Json(value, _) => of_value(value),
            Self::Tensor(Values { tensor, .. }) | Self::Array(tensor) if as_json => {
                tensor.elements().len() * size_of::<Value>()
            }
            Self::File(_, body) if as_json => 3 * body.len(),
            Self::List(items) => items.iter().map(|item| 128 + item.cost(as_json)).sum(),
            Self::Map(entries) => entries.iter().map(|(_, item)| 128 + item.cost(as_json)).sum(),
            other => other.size(),
        }
    }

    /// A key is a name, a place in a list, or `*` for every place.
    pub fn select(&self, path: &[String]) -> Result<Self> {
        let [key, rest @ ..] = path else { return Ok(self.clone()) };
        let place = key.strip_prefix("output_").unwrap_or(key).parse::<usize>().ok();
        match self {
            Self::Skipped => Ok(Self::Skipped),
            Self::Tensor(_) if key == "output_0" => self.select(rest),
            Self::Map(entries) => match entries.iter().find(|(name, _)| name == key) {
                Some((_, item)) => item.select(rest),
                None => Err(no_key(key, entries.iter().map(|(name, _)| name))),
            },
            Self::List(items) if key == "*" => {
                items.iter().map(|item| item.select(rest)).collect::<Result<_>>().map(Self::List)
            }
            Self::List(items) => match place.and_then(|place| items.get(place)) {
                Some(item) => item.select(rest),
                None => Err(no_place(key, items.len())),
            },
            Self::Json(value, _) => select_in(value, path).map(Self::json),
            Self::Tensor(_) | Self::Array(_) | Self::File(..) => {
                select_in(&self.to_json()?, path).map(Self::json)
            }
        }
    }

    /// A file becomes its text, or else its base64.
    pub fn to_json(&self) -> Result<Value> {
        Ok(match self {
            Self::Json(value, _) => Value::clone(value),
            Self::Tensor(values) => to_value(values.exact()),
            Self::Array(array) => to_value(array),
            Self::File(kind, body) if kind == Format::Csv.media_type() => {
                crate::csv::sole_cell(&text::decode(body)?)?.into()
            }
            Self::File(_, body) => {
                str::from_utf8(body).map_or_else(|_| STANDARD.encode(body), str::to_owned).into()
            }
            Self::List(items) => items.iter().map(Self::to_json).collect::<Result<_>>()?,
            Self::Map(entries) => {
                let entries = entries.iter().map(|(key, item)| Ok((key.clone(), item.to_json()?)));
                entries.collect::<Result<_>>()?
            }
            Self::Skipped => Value::Null,
        })
    }

    pub fn to_text(&self, memory: &Permit) -> Result<String> {
        if matches!(self, Self::Json(..) | Self::File(..))
            && let Value::String(text) = self.to_json()?
        {
            return memory.charge(text.len()).map(|()| text);
        }
        Ok(String::from_utf8_lossy(&self.encode(memory)?.body).into_owned())
    }

    /// As a model of tensors would read it from a body. Inner names join with dots.
    pub fn to_inputs(&self, datatype_of: DatatypeOf<'_>) -> Result<Vec<Input>> {
        let mut inputs = Vec::new();
        let mut add = |name: &str, position: usize, item: &Self| -> Result<()> {
            let full = |inner: &str| {
                if inner.is_empty() { name.to_owned() } else { format!("{name}.{inner}") }
            };
            for input in item.to_inputs(&|inner, _| datatype_of(&full(inner), position))? {
                inputs.push(Input { name: full(&input.name), ..input });
            }
            Ok(())
        };
        match self {
            Self::Tensor(values) => {
                let values = retyped(values, datatype_of("", 0))?;
                Ok(vec![Input { name: String::new(), values }])
            }
            Self::Map(entries) => {
                for (position, (name, item)) in entries.iter().enumerate() {
                    add(name, position, item)?;
                }
                Ok(inputs)
            }
            Self::List(items) if items.iter().any(|item| matches!(item, Self::Tensor(_))) => {
                for (position, item) in items.iter().enumerate() {
                    add(&position.to_string(), position, item)?;
                }
                Ok(inputs)
            }
            Self::Array(array)
                if array.datatype() == Datatype::Fp32
                    && datatype_of("", 0).is_none_or(Datatype::is_float) =>
            {
                Self::Tensor(Values { tensor: array.clone(), guessed: true, fallback: None })
                    .to_inputs(datatype_of)
            }
            Self::Skipped => Ok(Vec::new()),
            Self::File(kind, body) => {
                let Some(format) = Format::from_media_type(kind) else {
                    let message = format!("a model of tensors cannot read {}", quoted(kind));
                    return Err(Error::new(Kind::UnsupportedMedia, message));
                };
                decode(format, body, datatype_of)
            }
            _ => decode(Format::Json, &self.encode(&Permit::unlimited())?.body.into(), datatype_of),
        }
    }

    /// Fails unless all of it is numbers.
    pub fn to_response(&self) -> Result<Response> {
        fn lay_out(datum: &Datum, tensors: &mut Vec<HostTensor>) -> Result<Layout> {
            Ok(match datum {
                Datum::Skipped => Layout::Nothing,
                Datum::Tensor(values) => {
                    tensors.push(keeping_integers(values).clone());
                    Layout::Tensor(tensors.len() - 1)
                }
                Datum::List(items) => Layout::List(
                    items.iter().map(|item| lay_out(item, tensors)).collect::<Result<_>>()?,
                ),
                Datum::Map(entries) => {
                    let entries = entries
                        .iter()
                        .map(|(key, item)| Ok((key.clone(), lay_out(item, tensors)?)));
                    Layout::Dict(entries.collect::<Result<_>>()?)
                }
                other => lay_out(&Datum::of_inputs(other.to_inputs(&|_, _| None)?), tensors)?,
            })
        }
        let mut tensors = Vec::new();
        Ok(Response { layout: Arc::new(lay_out(self, &mut tensors)?), tensors })
    }
}

fn decode(format: Format, body: &Bytes, datatype_of: DatatypeOf<'_>) -> Result<Vec<Input>> {
    let hints = Hints { datatype_of, csv_header: CsvHeader::default() };
    Ok(crate::decode(format, body, hints)?.request.inputs)
}

/// Numbers that came with no datatype are FP32, unless that would change a whole number.
fn keeping_integers(values: &Values) -> &HostTensor {
    let exact = values.exact();
    let is_changed = |(exact, rounded): (Element, Element)| matches!(exact, Element::Integer(whole) if whole != rounded.as_f64() as i128);
    let is_lossy =
        values.fallback.is_some() && exact.elements().zip(values.tensor.elements()).any(is_changed);
    if is_lossy { exact } else { &values.tensor }
}

/// Numbers that came with no datatype take the model's.
fn retyped(values: &Values, wanted: Option<Datatype>) -> Result<Values> {
    let wanted = wanted.filter(|&wanted| values.guessed && wanted != values.tensor.datatype());
    let Some(wanted) = wanted else { return Ok(values.clone()) };
    let exact = values.exact();
    let tensor = HostTensor::from_elements(wanted, exact.shape().to_vec(), exact.elements());
    tensor.map(Values::typed).ok_or_else(|| bad_input!("its numbers do not fit {wanted}"))
}

fn no_key<'a>(key: &str, known: impl Iterator<Item = &'a String>) -> Error {
    bad_input!(
        "there is no {key}, among [{}]",
        some_of(&Vec::from_iter(known.map(|name| quoted(name))))
    )
}

fn no_place(key: &str, length: usize) -> Error {
    bad_input!("there is no {key} in a list of {length}")
}

fn select_in(value: &Value, path: &[String]) -> Result<Value> {
    let [key, rest @ ..] = path else { return Ok(value.clone()) };
    match value {
        Value::Object(entries) => {
            select_in(entries.get(key).ok_or_else(|| no_key(key, entries.keys()))?, rest)
        }
        Value::Array(items) if key == "*" => {
            items.iter().map(|item| select_in(item, rest)).collect()
        }
        Value::Array(items) => {
            let item = key.parse().ok().and_then(|place: usize| items.get(place));
            select_in(item.ok_or_else(|| no_place(key, items.len()))?, rest)
        }
        _ => Err(bad_input!("there is no {key} in a value that is neither an object nor a list")),
    }
}

fn to_value(tensor: &HostTensor) -> Value {
    let element = |element| match element {
        Element::Bool(value) => Value::from(value),
        Element::Integer(value) => serde_json::Number::from_i128(value).into(),
        Element::Float(value) => value.into(),
    };
    match *tensor.shape() {
        [] => tensor.elements().map(element).next().unwrap_or_default(),
        [_] => tensor.elements().map(element).collect(),
        [rows, ..] => (0..rows).map(|row| to_value(&tensor.row(row))).collect(),
    }
}

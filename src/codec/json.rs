//! JSON and JSON Lines bodies: a bare array, `instances`, `inputs`, or named inputs.

use std::{collections::HashSet, fmt};

use berth_core::{
    bad_input, bail,
    error::{Error, Place, Result, quoted},
    infer::{Form, Input},
    text,
};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{
    Decoded, Hints, Options, array,
    json_text::{invalid, parse},
    non_finite::Masked,
    numbers::Numbers,
};

/// More named tensors than any model takes.
pub const MAX_INPUTS: usize = 1024;
const MAX_NAME_LENGTH: usize = 1024;

pub fn decode_document(text: &str, hints: Hints<'_>) -> Result<Decoded> {
    let start = text.trim_ascii_start();
    if start.starts_with('{') {
        let masked = Masked::of(text);
        let mut documents =
            serde_json::Deserializer::from_str(&masked.text).into_iter::<Object<'_>>();
        let object = documents.next().ok_or_else(|| bad_input!("the body is empty"))?;
        let object = object.map_err(|error| invalid(error, text))?.unmask(&masked);
        let rest = &text[documents.byte_offset()..];
        if !rest.trim_ascii().is_empty() {
            return decode_several(text, rest, hints);
        }
        let mut options = Options::default();
        let inputs = read_inputs(object.into_tensors(&mut options)?, hints)?;
        return Ok(Decoded { options, ..Decoded::new(inputs, Form::Arrays) });
    }
    if holds_objects(start) {
        return Ok(Decoded::new(read_inputs(vec![(String::new(), start)], hints)?, Form::Arrays));
    }
    let mut numbers = Numbers::new((hints.datatype_of)("", 0));
    let (shape, rest) = array::read(start, &mut numbers)?;
    if !rest.trim_ascii().is_empty() {
        return decode_several(text, rest, hints);
    }
    Ok(Decoded::unnamed(numbers.finish(shape)?, Form::Arrays))
}

/// Batch jobs send JSON Lines as `application/json`. `rest` is what follows the first value.
fn decode_several(text: &str, rest: &str, hints: Hints<'_>) -> Result<Decoded> {
    let first = &text[..text.len() - rest.len()];
    let ends_its_line = rest.trim_start_matches([' ', '\t']).starts_with(['\r', '\n']);
    if ends_its_line && !first.trim_ascii().contains('\n') {
        return decode_lines(text, hints);
    }
    let rest = rest.trim_ascii_start();
    let line = text::line_at(text.as_bytes(), text.len() - rest.len());
    Err(bad_input!(
        "line {line}: {} follows the JSON value; send one value, or one record a line",
        quoted(rest.trim_ascii())
    ))
}

pub fn decode_lines(text: &str, hints: Hints<'_>) -> Result<Decoded> {
    let lines = text::records(text).map(|record| record.map(|(number, line)| (Some(number), line)));
    decode_records(lines, hints)
}

/// Each record comes with the line that its error is to name.
pub fn decode_records<'a>(
    records: impl Iterator<Item = Result<(Option<usize>, &'a str)>>,
    hints: Hints<'_>,
) -> Result<Decoded> {
    let mut rows = Rows::default();
    let mut options = Options::default();
    for record in records {
        let (number, line) = record?;
        let row = if line.trim_ascii_start().starts_with('{') {
            Object::parse(line).and_then(|object| object.into_tensors(&mut options))
        } else {
            Ok(vec![(String::new(), line)])
        };
        let pushed = row.and_then(|row| rows.push(row, hints));
        pushed.map_err(|error| number.map(Place::Line).into_iter().fold(error, Error::at))?;
    }
    let mut decoded = Decoded { options, ..Decoded::new(rows.finish()?, Form::Records) };
    decoded.framing.json_lines = true;
    Ok(decoded)
}

/// Tensors that are still text, by name.
type Texts<'a> = Vec<(String, &'a str)>;

fn read_inputs(tensors: Texts<'_>, hints: Hints<'_>) -> Result<Vec<Input>> {
    if let [(name, text)] = &tensors[..]
        && name.is_empty()
        && holds_objects(text)
    {
        return read_instances(text, hints);
    }
    let read = |(position, (name, text)): (usize, (String, &str))| {
        let mut numbers = Numbers::new((hints.datatype_of)(&name, position));
        let shape = array::read_all(text, &mut numbers).map_err(|error| in_input(error, &name))?;
        Ok(Input { values: numbers.finish(shape)?, name })
    };
    tensors.into_iter().enumerate().map(read).collect()
}

fn holds_objects(text: &str) -> bool {
    text.strip_prefix('[').is_some_and(|items| items.trim_ascii_start().starts_with('{'))
}

/// An array with one object of named inputs for each row.
fn read_instances(text: &str, hints: Hints<'_>) -> Result<Vec<Input>> {
    let mut rows = Rows::default();
    let masked = Masked::of(text);
    for (index, instance) in parse::<Vec<&RawValue>>(&masked.text)?.into_iter().enumerate() {
        let mut push = || {
            let object = Object::parse(masked.unmask(instance.get()))?;
            if ["datatype", "shape"].iter().all(|key| object.0.iter().any(|(name, _)| name == key))
            {
                bail!("this is a KServe v2 body; send it to /v2/models/NAME/infer");
            }
            rows.push(object.flatten()?, hints)
        };
        push().map_err(|error| error.at(Place::Item("instance", index)))?;
    }
    rows.finish()
}

fn in_input(error: Error, name: &str) -> Error {
    if name.is_empty() { error } else { error.at(Place::Input(name.to_owned())) }
}

/// Gathers records into one tensor for each name.
#[derive(Default)]
struct Rows {
    columns: Vec<Column>,
    count: usize,
}

struct Column {
    name: String,
    numbers: Numbers,
    row_shape: Vec<usize>,
}

impl Rows {
    fn push(&mut self, row: Texts<'_>, hints: Hints<'_>) -> Result<()> {
        let other_names = || bad_input!("this record names other inputs than the first does");
        if self.count == 0 {
            for (position, (name, _)) in row.iter().enumerate() {
                let numbers = Numbers::new((hints.datatype_of)(name, position));
                self.columns.push(Column { name: name.clone(), numbers, row_shape: Vec::new() });
            }
        } else if row.len() != self.columns.len() {
            return Err(other_names());
        }
        for (name, text) in row {
            let column = self.columns.iter_mut().find(|column| column.name == name);
            let Column { numbers, row_shape, .. } = column.ok_or_else(other_names)?;
            let shape = array::read_all(text, numbers).map_err(|error| in_input(error, &name))?;
            if self.count == 0 {
                *row_shape = shape;
            } else if shape != *row_shape {
                let message =
                    format!("this record has shape {shape:?}, but the first has {row_shape:?}");
                return Err(in_input(Error::bad_input(message), &name));
            }
        }
        self.count += 1;
        Ok(())
    }

    fn finish(self) -> Result<Vec<Input>> {
        let finish = |Column { name, numbers, row_shape }| {
            Ok(Input { name, values: numbers.finish([vec![self.count], row_shape].concat())? })
        };
        self.columns.into_iter().map(finish).collect()
    }
}

/// The entries of an object that may hold NaN.
pub fn entries(text: &str) -> Result<Vec<(String, &str)>> {
    Ok(Object::parse(text)?.0)
}

/// An object's entries in order, with their values still text.
struct Object<'a>(Texts<'a>);

impl<'a> Object<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let masked = Masked::of(text);
        Ok(parse::<Object<'_>>(&masked.text)?.unmask(&masked))
    }

    fn unmask<'b>(self, masked: &Masked<'b>) -> Object<'b> {
        Object(self.0.into_iter().map(|(key, value)| (key, masked.unmask(value))).collect())
    }

    /// Takes out the options, and opens an `inputs` or `instances` envelope.
    fn into_tensors(self, options: &mut Options) -> Result<Texts<'a>> {
        let mut tensors = Vec::new();
        for (key, value) in self.0 {
            match (key.as_str(), value.as_bytes()[0]) {
                ("model" | "adapters" | "parameters", b'n') => {}
                // Clients of TensorFlow Serving send it, and a model here has one signature.
                ("signature_name", b'"') if parse::<&str>(value)? == "serving_default" => {}
                ("model", b'"') => options.model = Some(parse(value)?),
                ("adapters", _) => {
                    let names = parse::<Vec<String>>(value)
                        .or_else(|_| parse(value).map(|name| vec![name]))?;
                    options.adapter =
                        options.adapter.take().or(names.into_iter().find(|name| !name.is_empty()));
                }
                ("parameters", b'{') => {
                    if let Some((name, _)) = Object::parse(value)?.0.first() {
                        bail!("this model takes no parameters, but got {}", quoted(name));
                    }
                }
                _ => tensors.push((key, value)),
            }
        }
        let content = match &tensors[..] {
            [(key, value)] if key == "inputs" || key == "instances" => *value,
            _ => return Object(tensors).flatten(),
        };
        if content.starts_with('{') {
            return Object::parse(content)?.flatten();
        }
        Ok(vec![(String::new(), content)])
    }

    /// Names the tensors of an inner object `outer.inner`.
    fn flatten(self) -> Result<Texts<'a>> {
        let mut tensors = Vec::new();
        for (name, value) in self.0 {
            if value.starts_with('{') {
                let inner = Object::parse(value)?.0.into_iter();
                tensors.extend(inner.map(|(key, value)| (format!("{name}.{key}"), value)));
            } else {
                tensors.push((name, value));
            }
            if tensors.len() > MAX_INPUTS {
                bail!("a request has at most {MAX_INPUTS} inputs");
            }
        }
        let mut seen = HashSet::new();
        if let Some((name, _)) = tensors.iter().find(|(name, _)| !seen.insert(name)) {
            bail!("input {} is given twice", quoted(name));
        }
        Ok(tensors)
    }
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        struct Entries;
        impl<'a> Visitor<'a> for Entries {
            type Value = Object<'a>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an object")
            }

            fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Object<'a>, M::Error> {
                let mut entries = Vec::new();
                while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
                    if entries.len() == MAX_INPUTS || key.len() > MAX_NAME_LENGTH {
                        let limits = format!(
                            "an object has at most {MAX_INPUTS} keys of {MAX_NAME_LENGTH} bytes"
                        );
                        return Err(serde::de::Error::custom(limits));
                    }
                    entries.push((key, value.get()));
                }
                Ok(Object(entries))
            }
        }
        deserializer.deserialize_map(Entries)
    }
}

//! Which outputs a v2 request asks for, and in what form.

use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed, quoted},
    infer::Response,
    memory::Permit,
    ports::Ports,
    tensor::{Content, Element, HostTensor, Named},
};
use serde_json::Value;

use super::unread::pass_over;
use crate::{Fields, json::MAX_INPUTS};

/// About what one class takes, with its text.
const CLASS_COST: usize = 128;

pub struct Wanted {
    /// Empty for all of them.
    outputs: Vec<Output>,
    binary: bool,
}

struct Output {
    name: String,
    is_binary: bool,
    /// Triton's classification: this many of the highest values, as text.
    classes: Option<usize>,
}

pub fn check_counts(inputs: usize, outputs: usize) -> Result<()> {
    if inputs.max(outputs) > MAX_INPUTS {
        bail!("a request names at most {MAX_INPUTS} inputs and as many outputs");
    }
    Ok(())
}

impl Wanted {
    pub fn all(binary: bool) -> Self {
        Self { outputs: Vec::new(), binary }
    }

    pub(crate) fn take(fields: &mut Fields) -> Result<Self> {
        let mut wanted = Self::all(fields.flag("binary_data_output")?);
        for output in fields.take::<Vec<Value>>("outputs")?.unwrap_or_default() {
            let name = output["name"].as_str().unwrap_or_default();
            let parameters = &output["parameters"];
            let names = parameters.as_object().into_iter().flat_map(|all| all.keys());
            pass_over(
                names.filter(|name| !["binary_data", "classification"].contains(&&name[..])),
            )?;
            let classes = parameters["classification"].as_u64().map(|count| count as usize);
            wanted.add(name.to_owned(), parameters["binary_data"].as_bool(), classes)?;
        }
        Ok(wanted)
    }

    pub fn add(
        &mut self,
        name: String,
        is_binary: Option<bool>,
        classes: Option<usize>,
    ) -> Result<()> {
        check_counts(0, self.outputs.len() + 1)?;
        if self.outputs.iter().any(|earlier| earlier.name == name) {
            bail!("output {} is asked for twice", quoted(&name));
        }
        let is_binary = is_binary.unwrap_or(self.binary);
        self.outputs.push(Output { name, is_binary, classes: classes.filter(|&count| count > 0) });
        Ok(())
    }

    /// For a model whose only output is known before it has run.
    pub fn check_sole(&self, sole: &str) -> Result<()> {
        let other = self.outputs.iter().find(|output| output.name != sole);
        other.map_or(Ok(()), |output| Err(no_output(&output.name, [sole])))
    }

    /// A model's outputs under the names of its ports, with classes where those are asked for.
    /// Its own names still work for a caller that uses them.
    pub fn name(
        &mut self,
        response: &Response,
        ports: &Ports,
        memory: &Permit,
    ) -> Result<Vec<Named>> {
        let mut all = ports.name_outputs(response)?;
        for Output { name, classes, .. } in &mut self.outputs {
            if all.iter().all(|known| known.name != *name) {
                all.extend(response.named().into_iter().find(|own| own.name == *name));
            }
            if let Some(count) = classes.take()
                && let Some(output) = all.iter_mut().find(|known| known.name == *name)
                && let Content::Numbers(tensor) = &output.content
            {
                let port = ports.outputs.iter().find(|port| port.spec.name == *name);
                let labels = port.map_or(&[][..], |port| &port.labels);
                let is_batched = ports.is_batched.unwrap_or(tensor.shape().len() > 1);
                output.content = classify(tensor, count, labels, is_batched, memory)?;
            }
        }
        Ok(all)
    }

    /// Each with whether it is wanted in binary.
    pub fn choose<'a>(&self, all: &'a [Named]) -> Result<Vec<(&'a Named, bool)>> {
        if self.outputs.is_empty() {
            return Ok(all.iter().map(|output| (output, self.binary)).collect());
        }
        let find = |Output { name, is_binary, classes }: &Output| {
            if classes.is_some() {
                bail!("the parameter classification is only for a model of tensors");
            }
            let output = all.iter().find(|known| known.name == *name);
            let unknown = || no_output(name, all.iter().map(|known| &known.name[..]));
            Ok((output.ok_or_else(unknown)?, *is_binary))
        };
        self.outputs.iter().map(find).collect()
    }
}

fn no_output<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    bad_input!("there is no output {}; the model has {}", quoted(name), listed(known))
}

/// `VALUE:INDEX:LABEL` for the highest values of each row.
fn classify(
    tensor: &HostTensor,
    count: usize,
    labels: &[String],
    is_batched: bool,
    memory: &Permit,
) -> Result<Content> {
    let rows = tensor.rows().filter(|_| is_batched);
    let width = tensor.elements().len() / rows.unwrap_or(1).max(1);
    let count = count.min(width);
    memory
        .charge(CLASS_COST * count * rows.unwrap_or(1) + size_of::<(usize, Element)>() * width)?;
    let mut values = tensor.elements();
    let mut elements = Vec::new();
    for _ in 0..rows.filter(|_| width > 0).unwrap_or(1) {
        let mut row = Vec::from_iter(values.by_ref().take(width).enumerate());
        row.sort_by(|(_, a), (_, b)| b.as_f64().total_cmp(&a.as_f64()));
        for (index, value) in row.into_iter().take(count) {
            let label = labels.get(index).map(|label| format!(":{label}")).unwrap_or_default();
            let digits = if tensor.datatype().is_float() { 6 } else { 0 };
            elements.push(format!("{:.digits$}:{index}{label}", value.as_f64()).into());
        }
    }
    Ok(Content::Strings { shape: rows.into_iter().chain([count]).collect(), elements })
}

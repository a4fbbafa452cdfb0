//! The names and shapes under which v2's callers know a model's tensors, where those are not the
//! model's own.

use crate::{
    bad_input, bail,
    error::{Error, Kind, Result},
    infer::{Input, Response},
    tensor::{Content, Named, TensorSpec},
};

#[derive(Debug, Clone, Default)]
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Whether axis 0 counts rows, if that is known.
    pub is_batched: Option<bool>,
}

#[derive(Debug, Clone)]
pub struct Port {
    pub spec: TensorSpec,
    /// The shape that the model itself has. Its axes of any size are those of `spec`, in order.
    pub inner_shape: Option<Vec<i64>>,
    pub labels: Vec<String>,
}

/// The position that a name such as `INPUT__1` stands for.
pub fn position_in(name: &str) -> Option<usize> {
    name.rsplit_once("__")?.1.parse().ok()
}

/// `shape`, which is of the form `from`, in the form `to`.
fn convert(shape: &[usize], from: &[i64], to: &[i64]) -> Vec<usize> {
    let mut free = shape.iter().zip(from).filter(|(_, size)| **size < 0).map(|(size, _)| *size);
    let size = |&size: &i64| size.try_into().unwrap_or_else(|_| free.next().unwrap_or(1));
    to.iter().map(size).collect()
}

impl Port {
    pub fn plain(spec: TensorSpec) -> Self {
        Self { spec, inner_shape: None, labels: Vec::new() }
    }

    pub fn is_consistent(&self) -> bool {
        let measure = |shape: &[i64]| {
            let fixed = shape.iter().filter(|&&size| size >= 0);
            let free = shape.len() - fixed.clone().count();
            (free, fixed.fold(1_i64, |product, size| product.saturating_mul(*size)))
        };
        self.inner_shape.as_ref().is_none_or(|inner| measure(inner) == measure(&self.spec.shape))
    }
}

impl Ports {
    pub fn shape_inputs(&self, inputs: &mut [Input]) -> Result<()> {
        for Input { name, values } in inputs {
            let port = self.inputs.iter().find(|port| port.spec.name == *name);
            let Some(Port { spec, inner_shape: Some(inner), .. }) = port else { continue };
            let shape = values.tensor.shape();
            if !spec.allows(shape) {
                bail!("input {name} has the shape {shape:?}, but the model takes {:?}", spec.shape);
            }
            *values = values.reshaped(&convert(shape, &spec.shape, inner))?;
        }
        Ok(())
    }

    /// An output is found by its name, else by the position in its name, else by its own position.
    pub fn name_outputs(&self, response: &Response) -> Result<Vec<Named>> {
        if self.outputs.is_empty() {
            return Ok(response.named());
        }
        let names = response.names();
        let output = |(position, Port { spec, inner_shape, .. }): (usize, &Port)| {
            let name = &spec.name;
            let index = names.iter().position(|known| known == name).or(position_in(name));
            let tensor = response.tensors.get(index.unwrap_or(position));
            let tensor =
                tensor.ok_or_else(|| bad_input!("it gives only {} outputs", names.len()))?;
            let tensor = match inner_shape {
                Some(inner) => tensor.reshaped(convert(tensor.shape(), inner, &spec.shape))?,
                None => tensor.clone(),
            };
            Ok(Named { name: name.clone(), content: Content::Numbers(tensor) })
        };
        let outputs = self.outputs.iter().enumerate().map(output).collect::<Result<_>>();
        outputs.map_err(|error: Error| {
            error.under("the model does not fit the outputs in its config").with_kind(Kind::Unfit)
        })
    }
}

//! What every model of tensors has, be it TorchScript, AOTInductor, ONNX or a Python worker's.

use std::collections::BTreeSet;

use berth_core::tensor::{Datatype, HostTensor, TensorSpec};

use crate::{Fault, Forward};

/// A call whose input values times weights come to less than this runs on one thread: idle OpenMP
/// threads spin, on cores that the I/O threads need. Sizes decide, and not timings, so that a
/// batch always gives the same bits.
pub(super) const SMALL_CALL: usize = 1 << 25;

/// A model with fewer weights than this, and rows no wider than that, is taken for a few dense
/// layers: a row meets each weight once.
const TINY_MODEL: usize = 1 << 15;
const NARROW_ROW: usize = 256;

/// One of `forward`'s parameters.
#[derive(Debug, Clone)]
pub struct Parameter {
    pub name: String,
    /// `None` when it takes something other than tensors.
    pub container: Option<Container>,
    pub optional: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Container {
    Tensor,
    /// A list or a tuple.
    Sequence,
    Dict,
}

/// Where one input tensor goes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Slot {
    pub parameter: usize,
    /// A dict's key, a sequence's index, or empty.
    pub key: String,
}

impl Slot {
    /// The input's full name: `x`, `batch.ids` or `images.0`.
    pub fn name(&self, parameters: &[Parameter]) -> String {
        let parameter = &parameters[self.parameter].name;
        if self.key.is_empty() { parameter.clone() } else { format!("{parameter}.{}", self.key) }
    }
}

/// One input tensor, as parts to be joined along axis 0.
pub struct Argument<'a> {
    pub slot: &'a Slot,
    pub parts: Vec<&'a HostTensor>,
}

/// What a model's file says about it.
#[derive(Debug, Clone, Default)]
pub struct ScriptFacts {
    pub parameters: Vec<Parameter>,
    /// The example inputs of a traced model.
    pub traced_inputs: Vec<(Slot, Datatype, Vec<usize>)>,
    /// Operations whose training flag a trace has fixed, out of reach of eval mode.
    pub fixed_in_training: BTreeSet<String>,
    /// The signature that an export has fixed, and the most rows that it allows.
    pub declared: Option<Vec<TensorSpec>>,
    pub max_rows: Option<usize>,
    /// Where the file itself names them.
    pub outputs: Vec<TensorSpec>,
    /// How many it has, where that is known.
    pub weights: Option<usize>,
}

impl ScriptFacts {
    /// Whether rows of such an input cost little beside a call itself.
    pub fn has_cheap_rows(&self, datatype: Datatype, shape: &[usize]) -> bool {
        let is_tiny = self.weights.is_some_and(|weights| weights < TINY_MODEL);
        is_tiny && datatype.is_float() && matches!(shape, [_, ..=NARROW_ROW])
    }

    pub fn of_export(inputs: Vec<TensorSpec>, max_rows: Option<usize>) -> Self {
        let parameter = |spec: &TensorSpec| Parameter {
            name: spec.name.clone(),
            container: Some(Container::Tensor),
            optional: false,
        };
        let parameters = inputs.iter().map(parameter).collect();
        Self { parameters, declared: Some(inputs), max_rows, ..Self::default() }
    }
}

/// A model that takes tensors and returns tensors.
pub trait Module: Send {
    fn facts(&self) -> &ScriptFacts;

    /// `arguments` are sorted by parameter, and a sequence's items by index.
    fn forward(&mut self, arguments: &[Argument<'_>]) -> Result<Forward, Fault>;
}

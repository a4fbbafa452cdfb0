//! One shard's part of each module. Within a block, the first linear layers are split by their
//! outputs and the last by its inputs, so that the shards' results need only be added up.

use std::ops::Range;

use super::{
    ModuleId, Modules, Parameters, Shape, Stored,
    adapter::{Change, LowRank},
    decoder::Layout,
};
use crate::tensor::{Datatype, HostTensor};

#[derive(Clone)]
enum Cut {
    Whole,
    /// Another shard has it.
    Absent,
    Outputs(Vec<Range<usize>>),
    /// One shard adds the biases, or the sum would have them several times.
    Inputs {
        range: Range<usize>,
        adds_bias: bool,
    },
}

#[derive(Clone)]
pub struct Slice(Vec<Cut>);

impl Slice {
    pub fn whole(modules: &Modules) -> Self {
        Self(vec![Cut::Whole; modules.all.len()])
    }

    /// `count` must divide the numbers of heads.
    pub fn of_decoder(modules: &Modules, layout: &Layout, index: usize, count: usize) -> Self {
        let Self(mut cuts) = Self::whole(modules);
        if count == 1 {
            return Self(cuts);
        }
        let sides = |id: ModuleId| modules.all[id].shape.sides();
        let own = |start: usize, length: usize| {
            start + length * index / count..start + length * (index + 1) / count
        };
        for block in &layout.blocks {
            // A fused layer holds the queries, the keys and the values side by side.
            let fused = block.qkv.iter().map(|&id| (id, 3 / block.qkv.len()));
            for (id, parts) in
                fused.chain(block.gate.into_iter().chain([block.up]).map(|id| (id, 1)))
            {
                let width = sides(id).1 / parts;
                cuts[id] = Cut::Outputs((0..parts).map(|part| own(part * width, width)).collect());
            }
            for id in [block.attention_output, block.down] {
                cuts[id] = Cut::Inputs { range: own(0, sides(id).0), adds_bias: index == 0 };
            }
        }
        let ends =
            [modules.embedding, layout.final_norm, layout.head].into_iter().chain(layout.positions);
        ends.filter(|_| index > 0).for_each(|id| cuts[id] = Cut::Absent);
        Self(cuts)
    }

    pub fn splits_inputs(&self, id: ModuleId) -> bool {
        matches!(self.0[id], Cut::Inputs { .. })
    }

    pub fn shape(&self, id: ModuleId, whole: Shape) -> Shape {
        match (&self.0[id], whole) {
            (Cut::Outputs(ranges), Shape::Linear { inputs, is_transposed, .. }) => Shape::Linear {
                inputs,
                outputs: ranges.iter().map(Range::len).sum(),
                is_transposed,
            },
            (Cut::Inputs { range, .. }, Shape::Linear { outputs, is_transposed, .. }) => {
                Shape::Linear { inputs: range.len(), outputs, is_transposed }
            }
            _ => whole,
        }
    }

    /// Each module that it has, with the type that its weight was saved in, and how many weights
    /// and biases are its own.
    pub fn counts(
        &self,
        stored: &Stored,
    ) -> impl Iterator<Item = (ModuleId, Datatype, usize, usize)> {
        (0..self.0.len()).filter_map(|id| {
            let Parameters { weight, bias } =
                self.present(id).and(stored.parameters[id].as_ref())?;
            let shape = self.shape(id, stored.modules.all[id].shape);
            let (saved, weights) = weight.as_ref().map_or((Datatype::Fp32, 0), |weight| {
                (weight.datatype(), shape.of_weight().iter().product())
            });
            Some((id, saved, weights, bias.as_ref().map_or(0, |_| shape.sides().1)))
        })
    }

    /// `None` if another shard has the module.
    pub fn parameters(&self, id: ModuleId, shape: Shape, all: &Parameters) -> Option<Parameters> {
        let cut = self.present(id)?;
        Some(Parameters { weight: cut.weight(shape, &all.weight), bias: cut.bias(&all.bias) })
    }

    pub fn change(&self, id: ModuleId, shape: Shape, all: &Change) -> Option<Change> {
        let cut = self.present(id)?;
        let low_rank =
            all.low_rank.as_ref().map(|LowRank { a, b, scale, bias, magnitude }| LowRank {
                a: cut.inputs(a, 1),
                b: cut.outputs(b, 0),
                scale: *scale,
                bias: cut.bias(bias),
                magnitude: magnitude.as_ref().map(|lengths| cut.outputs(lengths, 0)),
            });
        Some(Change {
            weight: cut.weight(shape, &all.weight),
            bias: cut.bias(&all.bias),
            rows: all.rows.clone(),
            low_rank,
        })
    }

    fn present(&self, id: ModuleId) -> Option<&Cut> {
        Some(&self.0[id]).filter(|cut| !matches!(cut, Cut::Absent))
    }
}

impl Cut {
    fn outputs(&self, tensor: &HostTensor, axis: usize) -> HostTensor {
        if let Self::Outputs(ranges) = self { tensor.pick(axis, ranges) } else { tensor.clone() }
    }

    fn inputs(&self, tensor: &HostTensor, axis: usize) -> HostTensor {
        match self {
            Self::Inputs { range, .. } => tensor.pick(axis, std::slice::from_ref(range)),
            _ => tensor.clone(),
        }
    }

    fn weight(&self, shape: Shape, weight: &Option<HostTensor>) -> Option<HostTensor> {
        let outputs = usize::from(matches!(shape, Shape::Linear { is_transposed: true, .. }));
        Some(self.inputs(&self.outputs(weight.as_ref()?, outputs), 1 - outputs))
    }

    fn bias(&self, bias: &Option<HostTensor>) -> Option<HostTensor> {
        let bias =
            bias.as_ref().filter(|_| !matches!(self, Self::Inputs { adds_bias: false, .. }))?;
        Some(self.outputs(bias, 0))
    }
}

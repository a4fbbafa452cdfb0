//! One shard's part of each module. Within a block, the first linear layers are split by their
//! outputs and the last by its inputs, so that the shards' results need only be added up.

use std::ops::Range;

use berth_core::{
    bad_input,
    error::{Result, listed},
    tensor::HostTensor,
};

use crate::{
    change::{Change, LowRank},
    formats::{Storage, StoredWeight},
    modules::{ModuleId, Projection, Shape},
    spec::{AttentionSpec, BlockSpec, ModelSpec},
    stored::Stored,
};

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
pub struct Shard {
    pub index: usize,
    /// How many shards there are.
    pub count: usize,
    /// By module.
    cuts: Vec<Cut>,
}

/// A shard's part of one module's stored weight and bias.
pub struct Part<'a> {
    /// `None` when it is the embedding's own.
    pub weight: Option<WeightPart<'a>>,
    pub bias: Option<HostTensor>,
}

pub struct WeightPart<'a> {
    whole: &'a dyn StoredWeight,
    whole_shape: Shape,
    cut: &'a Cut,
}

impl Shard {
    /// Each shard takes whole heads.
    pub fn check_count(spec: &ModelSpec, count: usize) -> Result<()> {
        let divides = |block: &BlockSpec, count| block.attention.kv_heads.is_multiple_of(count);
        let Some(block) = spec.blocks.iter().find(|block| !divides(block, count)) else {
            return Ok(());
        };
        let AttentionSpec { heads, kv_heads, .. } = block.attention;
        let possible =
            (1..=kv_heads).filter(|&count| spec.blocks.iter().all(|block| divides(block, count)));
        Err(bad_input!("a tensor-parallel degree of {count} does not divide its {heads} query heads and {kv_heads} key-value heads").advise(format!("the degrees that do are {}", listed(possible))))
    }

    pub fn whole(spec: &ModelSpec) -> Self {
        Self { index: 0, count: 1, cuts: vec![Cut::Whole; spec.modules.all.len()] }
    }

    /// The first shard also has what comes before the blocks, and after them.
    pub fn new(spec: &ModelSpec, index: usize, count: usize) -> Self {
        let mut shard = Self { index, count, ..Self::whole(spec) };
        if count == 1 {
            return shard;
        }
        for BlockSpec { attention, mlp, .. } in &spec.blocks {
            for (input, output) in [(&attention.qkv, attention.output), (&mlp.input, mlp.output)] {
                shard.cut_outputs(input);
                let range = shard.share_of(0, spec.modules.all[output].shape.inputs());
                shard.cuts[output] = Cut::Inputs { range, adds_bias: index == 0 };
            }
        }
        if index > 0 {
            let ends =
                [spec.input.positions, spec.input.norm, spec.final_norm].into_iter().flatten();
            for id in ends.chain([spec.modules.embedding, spec.modules.lm_head]) {
                shard.cuts[id] = Cut::Absent;
            }
        }
        shard
    }

    fn share_of(&self, start: usize, length: usize) -> Range<usize> {
        start + length * self.index / self.count..start + length * (self.index + 1) / self.count
    }

    fn cut_outputs(&mut self, Projection { modules, widths }: &Projection) {
        for (&id, widths) in modules.iter().zip(widths.chunks(widths.len() / modules.len())) {
            let share = |part: usize| self.share_of(widths[..part].iter().sum(), widths[part]);
            self.cuts[id] = Cut::Outputs((0..widths.len()).map(share).collect());
        }
    }

    /// The widths of its own parts of a projection.
    pub fn widths(&self, projection: &Projection) -> impl Iterator<Item = usize> {
        projection.widths.iter().map(|&width| self.share_of(0, width).len())
    }

    pub fn splits_inputs(&self, id: ModuleId) -> bool {
        matches!(self.cuts[id], Cut::Inputs { .. })
    }

    pub fn shape(&self, id: ModuleId, whole: Shape) -> Shape {
        self.cuts[id].shape(whole)
    }

    /// `None` if the checkpoint lacks the module, or another shard has it.
    pub fn part<'a>(&'a self, stored: &'a Stored, id: ModuleId) -> Option<Part<'a>> {
        let cut = self.present(id)?;
        let parameters = stored.parameters[id].as_ref()?;
        let whole_shape = stored.spec.modules.all[id].shape;
        let weight =
            parameters.weight.as_deref().map(|whole| WeightPart { whole, whole_shape, cut });
        Some(Part { weight, bias: cut.bias(&parameters.bias) })
    }

    /// Its part of what an adapter does to a module, which has this shape when whole.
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
        let weight = all.weight.as_ref().map(|weight| cut.weight(shape, weight));
        Some(Change { weight, bias: cut.bias(&all.bias), rows: all.rows.clone(), low_rank })
    }

    fn present(&self, id: ModuleId) -> Option<&Cut> {
        Some(&self.cuts[id]).filter(|cut| !matches!(cut, Cut::Absent))
    }
}

impl WeightPart<'_> {
    pub fn storage(&self) -> Storage {
        self.whole.storage()
    }

    pub fn shape(&self) -> Shape {
        self.cut.shape(self.whole_shape)
    }

    pub fn value_count(&self) -> usize {
        self.shape().of_matrix().iter().product()
    }

    /// Fills in one of its rows.
    pub fn read(&self, row: usize, values: &mut [f32]) {
        match self.cut {
            Cut::Inputs { range, .. } => self.whole.read(row, range.start, values),
            Cut::Outputs(ranges) => {
                let row = ranges.iter().cloned().flatten().nth(row).unwrap_or_default();
                self.whole.read(row, 0, values);
            }
            Cut::Whole | Cut::Absent => self.whole.read(row, 0, values),
        }
    }

    /// In the order of [`Shape::of_weight`].
    pub fn to_tensor(&self) -> Result<HostTensor> {
        Ok(self.cut.weight(self.whole_shape, &self.whole.to_tensor(self.whole_shape)?))
    }
}

impl Cut {
    fn shape(&self, mut shape: Shape) -> Shape {
        match (self, &mut shape) {
            (Self::Outputs(ranges), Shape::Linear { outputs, .. }) => {
                *outputs = ranges.iter().map(Range::len).sum()
            }
            (Self::Inputs { range, .. }, Shape::Linear { inputs, .. }) => *inputs = range.len(),
            _ => {}
        }
        shape
    }

    fn outputs(&self, tensor: &HostTensor, axis: usize) -> HostTensor {
        if let Self::Outputs(ranges) = self { tensor.pick(axis, ranges) } else { tensor.clone() }
    }

    fn inputs(&self, tensor: &HostTensor, axis: usize) -> HostTensor {
        match self {
            Self::Inputs { range, .. } => tensor.pick(axis, std::slice::from_ref(range)),
            _ => tensor.clone(),
        }
    }

    fn weight(&self, shape: Shape, weight: &HostTensor) -> HostTensor {
        let outputs = usize::from(shape.is_transposed());
        self.inputs(&self.outputs(weight, outputs), 1 - outputs)
    }

    fn bias(&self, bias: &Option<HostTensor>) -> Option<HostTensor> {
        let bias =
            bias.as_ref().filter(|_| !matches!(self, Self::Inputs { adds_bias: false, .. }))?;
        Some(self.outputs(bias, 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_of_two_shards_has_the_second_half_of_each_part() {
        let stored = crate::stored::tests::tiny_phi3(&[]).unwrap();
        let shard = Shard::new(&stored.spec, 1, 2);
        assert!(shard.part(&stored, stored.spec.modules.embedding).is_none());
        let attention = &stored.spec.blocks[0].attention;
        for (id, rows, columns) in [
            // The queries are rows 0 to 7, the keys 8 to 11, and the values 12 to 15.
            (attention.qkv.modules[0], vec![4, 5, 6, 7, 10, 11, 14, 15], 0..8_usize),
            (attention.output, Vec::from_iter(0..8), 4..8),
        ] {
            let weight = shard.part(&stored, id).unwrap().weight.unwrap();
            let mut wanted = Vec::new();
            let mut read = vec![0.0; weight.value_count()];
            for (index, values) in read.chunks_mut(columns.len()).enumerate() {
                wanted.extend(columns.clone().map(|column| (8 * rows[index] + column) as f32));
                weight.read(index, values);
            }
            assert_eq!(read, wanted);
            let wanted = HostTensor::from_floats(vec![rows.len(), columns.len()], &wanted).unwrap();
            assert_eq!(weight.to_tensor().unwrap(), wanted);
        }
    }
}

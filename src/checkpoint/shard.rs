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
    cut::{Cut, Rows, WeightPart},
    modules::{ModuleId, Projection, Shape},
    spec::{AttentionSpec, Body, ModelSpec},
    stored::Stored,
};

#[derive(Clone)]
pub struct Shard {
    pub index: usize,
    /// How many shards there are.
    pub count: usize,
    /// By module. `None` if another shard has it.
    cuts: Vec<Option<Cut>>,
}

/// A shard's part of one module's stored weight and bias.
pub struct Part<'a> {
    /// `None` when it is the embedding's own.
    pub weight: Option<WeightPart<'a>>,
    pub bias: Option<HostTensor>,
}

impl Shard {
    /// Each shard takes whole heads.
    pub fn check_count(spec: &ModelSpec, count: usize) -> Result<()> {
        if let Some(part) = indivisible_part(spec).filter(|_| count > 1) {
            return Err(bad_input!(
                "tensor parallelism is not implemented for a model with {part}"
            )
            .advise("serve it with --tensor-parallel 1"));
        }
        let heads =
            Vec::from_iter(spec.stacks().flat_map(|stack| &stack.branches).filter_map(|branch| {
                match &branch.body {
                    Body::Attention(AttentionSpec { heads, kv_heads, .. }) => {
                        Some((*heads, *kv_heads))
                    }
                    Body::DeltaNet(net) => Some((net.key_heads, net.key_heads)),
                    _ => None,
                }
            }));
        let undivided = |count| heads.iter().find(|(_, kv_heads)| !kv_heads.is_multiple_of(count));
        let Some(&(heads, kv_heads)) = undivided(count) else { return Ok(()) };
        let possible = (1..=kv_heads).filter(|&count| undivided(count).is_none());
        Err(bad_input!("a tensor-parallel degree of {count} does not divide its {heads} query heads and {kv_heads} key-value heads").advise(format!("the degrees that do are {}", listed(possible))))
    }

    pub fn whole(spec: &ModelSpec) -> Self {
        Self::new(spec, 0, 1)
    }

    /// The first shard also has what comes before the blocks, and after them.
    pub fn new(spec: &ModelSpec, index: usize, count: usize) -> Self {
        let mut shard = Self { index, count, cuts: vec![Some(Cut::Whole); spec.modules.all.len()] };
        for branch in spec.stacks().flat_map(|stack| &stack.branches) {
            for (input, output) in branch.body.products() {
                shard.cut_outputs(spec, &input.modules, &input.widths);
                if count > 1 {
                    let range = shard.share_of(0, spec.modules.all[output].shape.inputs());
                    shard.cuts[output] = Some(Cut::Inputs { range, adds_bias: index == 0 });
                }
            }
            match &branch.body {
                Body::Attention(attention) => {
                    shard.cut_outputs(spec, attention.sinks.as_slice(), &[attention.heads]);
                    if let Some(cross) = &attention.cross {
                        shard.cut_outputs(spec, &cross.modules, &cross.widths);
                    }
                }
                Body::DeltaNet(net) => {
                    shard.cut_outputs(spec, &[net.convolution], &net.input.widths);
                    shard.cut_outputs(spec, &net.decay, &[net.value_heads; 2]);
                }
                _ => {}
            }
        }
        if index > 0 {
            let ends = [spec.stack.input.positions, spec.stack.input.norm, spec.stack.final_norm]
                .into_iter()
                .flatten();
            for id in ends.chain([spec.modules.embedding, spec.modules.lm_head]) {
                shard.cuts[id] = None;
            }
        }
        shard
    }

    fn share_of(&self, start: usize, length: usize) -> Range<usize> {
        start + length * self.index / self.count..start + length * (self.index + 1) / self.count
    }

    /// Each module has the next few of the parts with these widths.
    fn cut_outputs(&mut self, spec: &ModelSpec, ids: &[ModuleId], widths: &[usize]) {
        let mut widths = widths.iter().copied();
        for &id in ids {
            let module = &spec.modules.all[id];
            let outputs = module.shape.outputs();
            let mut ranges = Vec::new();
            let mut start = 0;
            while start < outputs
                && let Some(width) = widths.next()
            {
                ranges.push(self.share_of(start, width));
                start += width;
            }
            let interleaving = module.interleaving.map(|order| (order, outputs / order.parts));
            if self.count > 1 || interleaving.is_some() {
                self.cuts[id] = Some(Cut::Outputs(Rows { ranges, interleaving }));
            }
        }
    }

    /// The widths of its own parts of a projection.
    pub fn widths(&self, projection: &Projection) -> impl Iterator<Item = usize> {
        projection.widths.iter().map(|&width| self.share_of(0, width).len())
    }

    pub fn splits_inputs(&self, id: ModuleId) -> bool {
        matches!(self.cuts[id], Some(Cut::Inputs { .. }))
    }

    pub fn shape(&self, id: ModuleId, whole: Shape) -> Shape {
        self.cuts[id].as_ref().map_or(whole, |cut| cut.shape(whole))
    }

    /// `None` if the checkpoint lacks the module, or another shard has it.
    pub fn part<'a>(&'a self, stored: &'a Stored, id: ModuleId) -> Option<Part<'a>> {
        let cut = self.cuts[id].as_ref()?;
        let parameters = stored.parameters[id].as_ref()?;
        let whole_shape = stored.spec.modules.all[id].shape;
        let weight = parameters.weight.as_ref().map(|whole| WeightPart { whole, whole_shape, cut });
        Some(Part { weight, bias: cut.bias(&parameters.bias) })
    }

    /// Its part of what an adapter does to a module, which has this shape when whole.
    pub fn change(&self, id: ModuleId, shape: Shape, all: &Change) -> Option<Change> {
        let cut = self.cuts[id].as_ref()?;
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
}

/// What every shard would need all of.
fn indivisible_part(spec: &ModelSpec) -> Option<&'static str> {
    if spec.attentions().any(|attention| spec.has_norm_across_heads(attention)) {
        return Some("one norm over all its heads");
    }
    spec.stack.input.per_block.map(|_| "embeddings for each layer")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_of_two_shards_has_the_second_half_of_each_part() {
        let stored = crate::stored::tests::tiny_phi3(&[]).unwrap();
        let shard = Shard::new(&stored.spec, 1, 2);
        assert!(shard.part(&stored, stored.spec.modules.embedding).is_none());
        let attention = stored.spec.attentions().next().unwrap();
        for (id, rows, columns) in [
            // The queries are rows 0 to 7, the keys 8 to 11, and the values 12 to 15.
            (attention.qkv.modules[0], vec![4, 5, 6, 7, 10, 11, 14, 15], 0..8_usize),
            (attention.output, Vec::from_iter(0..8), 4..8),
        ] {
            let weight = shard.part(&stored, id).unwrap().weight.unwrap();
            let mut wanted = Vec::new();
            let mut read = vec![0.0; weight.value_count()];
            let weight = weight.floats().unwrap();
            for (index, values) in read.chunks_mut(columns.len()).enumerate() {
                wanted.extend(columns.clone().map(|column| (8 * rows[index] + column) as f32));
                weight.read(index, values);
            }
            assert_eq!(read, wanted);
            let wanted = HostTensor::from_floats(vec![rows.len(), columns.len()], &wanted).unwrap();
            assert_eq!(weight.to_tensor(), wanted);
        }
    }
}

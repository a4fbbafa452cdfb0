//! One forward pass through the blocks of any spec, by libtorch, for decoders and encoders alike.

use std::{collections::HashMap, ops::Range};

use berth_checkpoint::{
    ModuleId,
    spec::{AttentionSpec, Body, Branch, DeltaNetSpec, PerBlockInput, Stack},
};
use berth_kernels::Recurrence;
use tch::Tensor;

use crate::{
    all_reduce::AllReduce,
    delta_net::DeltaRule,
    mlp,
    options::Result,
    rotation::{Position, Rotation},
    segments::Segments,
    weights::Weights,
};

pub struct Pass<'a> {
    weights: &'a Weights,
    stack: &'a Stack,
    segments: &'a Segments<'a>,
    positions: &'a [Position],
    /// One for each of the stack's ropes.
    rotations: Vec<Rotation>,
    all_reduce: &'a AllReduce,
}

/// What goes into the blocks.
pub struct Embedded {
    pub x: Tensor,
    /// Tokens by blocks by width, for a model that gives each block an input of its own.
    pub block_inputs: Option<Tensor>,
}

/// It gets the layer's index in the cache, and queries, keys and values as tokens by heads by head
/// size. Cross-attention has only queries. It gives a flat row for each token.
type Attend<'a> = &'a mut dyn FnMut(usize, &AttentionSpec, &[Tensor]) -> Result<Tensor>;

/// How the branches reach a sequence's other tokens.
pub struct Past<'a> {
    pub attend: Attend<'a>,
    pub recurrences: &'a [Recurrence<'a>],
    pub states: Option<&'a Tensor>,
}

/// What goes into the first block. `types` may be empty for a model that has none.
pub fn embed(
    weights: &Weights,
    stack: &Stack,
    segments: &Segments<'_>,
    ids: &Tensor,
    types: &[usize],
    positions: &[Position],
) -> Result<Tensor> {
    let Weights { layers, options, .. } = weights;
    let mut x = embed_tokens(weights, stack, segments, ids)?;
    if let Some(table) = stack.input.token_types {
        _ = x.f_add_(&layers[table].embed(&options.indices(types.iter().copied())?, segments)?)?;
    }
    add_positions(weights, stack, segments, x, positions)
}

pub fn embed_tokens(
    weights: &Weights,
    stack: &Stack,
    segments: &Segments<'_>,
    ids: &Tensor,
) -> Result<Tensor> {
    let mut x = weights.layers[weights.spec.modules.embedding].embed(ids, segments)?;
    if let Some(scale) = stack.input.scale {
        _ = x.f_mul_scalar_(scale)?;
    }
    Ok(x)
}

/// And then the norm of the embeddings.
pub fn add_positions(
    weights: &Weights,
    stack: &Stack,
    segments: &Segments<'_>,
    mut x: Tensor,
    positions: &[Position],
) -> Result<Tensor> {
    if let Some(table) = stack.input.positions {
        let rows = positions.iter().map(|position| stack.input.first_position + position.index);
        _ = x.f_add_(&weights.layers[table].embed(&weights.options.indices(rows)?, segments)?)?;
    }
    weights.norm(stack.input.norm, x, segments)
}

impl Embedded {
    pub fn new(
        weights: &Weights,
        segments: &Segments<'_>,
        ids: &Tensor,
        x: Tensor,
    ) -> Result<Self> {
        let spec = &weights.spec;
        let Some(PerBlockInput { table, projection, norm }) = spec.stack.input.per_block else {
            return Ok(Self { x, block_inputs: None });
        };
        let width = weights.layers[norm].shape.outputs();
        let by_block = |all: Tensor| all.f_unflatten(1, [-1, width as i64]);
        let projected = by_block(weights.linear(projection, &x, segments)?)?;
        let projected = projected.f_div_scalar((spec.hidden() as f64).sqrt())?;
        let own = by_block(weights.layers[table].embed(ids, segments)?)?;
        let sum = own.f_mul_scalar((width as f64).sqrt())?.f_add(&weights.norm(
            Some(norm),
            projected,
            segments,
        )?)?;
        Ok(Self { x, block_inputs: Some(sum.f_mul_scalar(std::f64::consts::FRAC_1_SQRT_2)?) })
    }
}

impl<'a> Pass<'a> {
    pub fn new(
        weights: &'a Weights,
        stack: &'a Stack,
        segments: &'a Segments<'a>,
        positions: &'a [Position],
        all_reduce: &'a AllReduce,
    ) -> Result<Self> {
        let rotations =
            stack.ropes.iter().map(|rope| Rotation::new(rope, positions, weights.options));
        let rotations = rotations.collect::<Result<_>>()?;
        Ok(Self { weights, stack, segments, positions, rotations, all_reduce })
    }

    pub fn run(
        &self,
        Embedded { mut x, block_inputs }: Embedded,
        mut past: Past<'_>,
        branches: Range<usize>,
    ) -> Result<Tensor> {
        let Self { weights, stack, segments, .. } = *self;
        let mut lent = HashMap::from_iter(
            stack.attentions().filter_map(|each| Some((each.borrows?, Vec::new()))),
        );
        let mut held = None;
        let mut branches =
            stack.branches_with_places().take(branches.end).skip(branches.start).peekable();
        while let Some((branch, place)) = branches.next() {
            let normed = self.norm(branch.norms.input, x.shallow_clone())?;
            let part = match &branch.body {
                Body::Attention(spec) => {
                    self.attention(&normed, spec, place, &mut lent, &mut past)?
                }
                Body::DeltaNet(spec) => self.delta_net(&normed, spec, place, &past)?,
                Body::Mlp(spec) => {
                    let own = block_inputs.as_ref().zip(spec.block_input);
                    let own = own.map(|(all, block)| all.f_select(1, block as i64)).transpose()?;
                    mlp::dense(weights, spec, &normed, own, segments)?
                }
                Body::Experts(spec) => {
                    let own =
                        spec.norm.map(|_| self.norm(spec.norm, x.shallow_clone())).transpose()?;
                    mlp::mixture(
                        weights,
                        spec,
                        [&normed, own.as_ref().unwrap_or(&normed)],
                        segments,
                    )?
                }
            };
            let whole = self.all_reduce.sum(Some(part), weights.options.device)?;
            let result = self.norm(branch.norms.output, whole)?;
            if branches.peek().is_some_and(|(next, _)| next.is_parallel) {
                held = Some(result);
            } else {
                x = self.join(x, branch, result, held.take())?;
            }
        }
        Ok(x)
    }

    fn norm(&self, module: Option<ModuleId>, x: Tensor) -> Result<Tensor> {
        self.weights.norm(module, x, self.segments)
    }

    /// `held` is the result of the branch before a parallel one.
    fn join(
        &self,
        mut x: Tensor,
        branch: &Branch,
        mut result: Tensor,
        held: Option<Tensor>,
    ) -> Result<Tensor> {
        if let Some(held) = held {
            result = self.norm(branch.norms.both, result.f_add(&held)?)?;
        }
        if let Some(scale) = branch.scale {
            result = result.f_mul_scalar(scale)?;
        }
        _ = x.f_add_(&result)?;
        let mut x = self.norm(branch.norms.sum, x)?;
        if let Some(gain) = branch.gain {
            _ = x.f_mul_(&self.weights.parameter(gain)?)?;
        }
        Ok(x)
    }

    /// `lent` keeps the new keys and values of the layers that others borrow from.
    fn attention(
        &self,
        x: &Tensor,
        spec: &AttentionSpec,
        layer: usize,
        lent: &mut HashMap<usize, Vec<Tensor>>,
        past: &mut Past<'_>,
    ) -> Result<Tensor> {
        let Self { weights, segments, .. } = *self;
        let mut parts = weights.project(&spec.qkv, x, segments)?;
        let gates = spec.is_gated.then(|| parts.remove(1));
        for (index, (part, norm)) in parts.iter_mut().zip(spec.norms).enumerate() {
            let width = norm.map_or(spec.head_size, |norm| weights.layers[norm].shape.outputs());
            let normed = self.norm(norm, part.f_unflatten(1, [-1, width as i64])?)?;
            *part = normed.f_view([x.size2()?.0, -1, spec.head_size as i64])?;
            if let Some(rope) = spec.rope.filter(|_| index < 2) {
                *part = self.rotations[rope].apply(part.shallow_clone())?;
            }
        }
        if let Some(growth) = spec.growth {
            let factors =
                Vec::from_iter(self.positions.iter().map(|position| growth.at(position.index)));
            _ = parts[0].f_mul_(&weights.options.send(&factors)?.f_view([-1, 1, 1])?)?;
        }
        if let Some(kept) = lent.get_mut(&layer) {
            kept.extend(parts.drain(1..));
            parts.extend(kept.iter().map(Tensor::shallow_clone));
        }
        let mut mixed = (past.attend)(layer, spec, &parts)?;
        if let Some(gates) = gates {
            _ = mixed.f_mul_(&gates.f_sigmoid()?)?;
        }
        weights.layers[spec.output].linear(&mixed, segments)
    }

    /// Its part of a whole state starts at `place`.
    fn delta_net(
        &self,
        x: &Tensor,
        spec: &DeltaNetSpec,
        place: usize,
        past: &Past<'_>,
    ) -> Result<Tensor> {
        let Self { weights, segments, .. } = *self;
        let parts = weights.project(&spec.input, x, segments)?;
        let [start, size] = [place, spec.value_heads * spec.head_state()]
            .map(|size| (size / weights.shard.count) as i64);
        let states = past.states.map(|all| all.f_narrow(1, start, size)).transpose()?;
        let heads =
            DeltaRule::new(weights, spec, &parts)?.apply(past.recurrences, states.as_ref())?;
        let normed = self.norm(Some(spec.norm), heads.f_to_kind(weights.options.kind)?)?;
        let gated = normed.f_flatten(1, 2)?.f_mul(&parts[3].f_silu()?)?;
        weights.layers[spec.output].linear(&gated, segments)
    }
}

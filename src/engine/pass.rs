//! One forward pass through the blocks of any spec, by libtorch, for decoders and encoders alike.

use berth_checkpoint::{
    ModuleId, Projection,
    spec::{AttentionSpec, BlockSpec, MlpSpec, Norms},
};
use tch::Tensor;

use crate::{
    all_reduce::AllReduce,
    layer::activate,
    options::Result,
    rotation::{Position, Rotation},
    segments::Segments,
    weights::Weights,
};

pub struct Pass<'a> {
    weights: &'a Weights,
    segments: &'a Segments<'a>,
    /// One for each of the spec's ropes.
    rotations: Vec<Rotation>,
    all_reduce: &'a AllReduce,
}

/// What goes into the first block. `types` may be empty for a model that has none.
pub fn embed(
    weights: &Weights,
    segments: &Segments<'_>,
    ids: &Tensor,
    types: &[usize],
    positions: &[Position],
) -> Result<Tensor> {
    let Weights { spec, layers, options, .. } = weights;
    let mut x = layers[spec.modules.embedding].embed(ids, segments)?;
    if let Some(scale) = spec.input.scale {
        x = x.f_mul_scalar_(scale)?;
    }
    if let Some(table) = spec.input.token_types {
        _ = x.f_add_(&layers[table].embed(&options.indices(types.iter().copied())?, segments)?)?;
    }
    if let Some(table) = spec.input.positions {
        let indices = options.indices(positions.iter().map(|position| position.index))?;
        _ = x.f_add_(&layers[table].embed(&indices, segments)?)?;
    }
    weights.norm(spec.input.norm, x, segments)
}

impl<'a> Pass<'a> {
    pub fn new(
        weights: &'a Weights,
        segments: &'a Segments<'a>,
        positions: &[Position],
        all_reduce: &'a AllReduce,
    ) -> Result<Self> {
        let rotations =
            weights.spec.ropes.iter().map(|rope| Rotation::new(rope, positions, weights.options));
        Ok(Self { weights, segments, rotations: rotations.collect::<Result<_>>()?, all_reduce })
    }

    /// `attend` gets queries, keys and values as tokens by heads by head size, and gives a flat
    /// row for each token.
    pub fn block(
        &self,
        x: Tensor,
        block: &BlockSpec,
        attend: impl FnOnce([&Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let x = self
            .branch(x, &block.attention_norms, |x| self.attention(x, &block.attention, attend))?;
        self.branch(x, &block.mlp_norms, |x| self.mlp(x, &block.mlp))
    }

    fn norm(&self, module: Option<ModuleId>, x: Tensor) -> Result<Tensor> {
        self.weights.norm(module, x, self.segments)
    }

    fn branch(
        &self,
        mut x: Tensor,
        norms: &Norms,
        compute: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let part = compute(&self.norm(norms.input, x.shallow_clone())?)?;
        let whole = self.all_reduce.sum(Some(part), self.weights.options.device)?;
        _ = x.f_add_(&self.norm(norms.output, whole)?)?;
        self.norm(norms.sum, x)
    }

    fn project(&self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>> {
        let layers = projection.modules.iter().map(|&id| &self.weights.layers[id]);
        let results =
            layers.map(|layer| layer.linear(x, self.segments)).collect::<Result<Vec<_>>>()?;
        if results.len() == projection.widths.len() {
            return Ok(results);
        }
        let widths =
            Vec::from_iter(self.weights.shard.widths(projection).map(|width| width as i64));
        let parts = results[0].f_split_with_sizes(widths, 1)?;
        Ok(parts.iter().map(Tensor::f_contiguous).collect::<Result<_, _>>()?)
    }

    fn attention(
        &self,
        x: &Tensor,
        spec: &AttentionSpec,
        attend: impl FnOnce([&Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let qkv = self.project(&spec.qkv, x)?;
        let heads =
            |part: usize| qkv[part].f_view([qkv[part].size2()?.0, -1, spec.head_size as i64]);
        let prepare = |part: usize| {
            let heads = self.norm(spec.qk_norms.map(|norms| norms[part]), heads(part)?)?;
            match spec.rope {
                Some(rope) => self.rotations[rope].apply(heads),
                None => Ok(heads),
            }
        };
        let mixed = attend([&prepare(0)?, &prepare(1)?, &heads(2)?])?;
        self.weights.layers[spec.output].linear(&mixed, self.segments)
    }

    fn mlp(&self, x: &Tensor, spec: &MlpSpec) -> Result<Tensor> {
        let mut parts = self.project(&spec.input, x)?;
        let mut y = activate(parts.remove(0), spec.activation)?;
        if let Some(up) = parts.pop() {
            _ = y.f_mul_(&up)?;
        }
        self.weights.layers[spec.output].linear(&y, self.segments)
    }
}

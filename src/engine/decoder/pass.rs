//! One forward pass of a decoder, for every family.

use std::collections::{HashMap, hash_map::Entry};

use tch::Tensor;

use super::{
    Shard,
    attention::{Access, KvCache},
};
use crate::{
    checkpoint::{
        Activation, ModuleId,
        decoder::{Architecture, Block, Layout, Rope},
    },
    engine::{
        Fault, Weights,
        kernels::{self, Isa},
        layer::{Layer, Place, Result, activate},
        peers::Peers,
        segments::Segments,
        transfer::{floats, floats_mut},
    },
    schedule::Chunk,
};

struct Pass<'a> {
    weights: &'a Weights,
    model: &'a Architecture,
    segments: Segments<'a>,
    rotation: Option<Rotation>,
    /// By sliding window.
    accesses: HashMap<Option<usize>, Access>,
}

/// The logits that the plan wants, if it wants any and this is the first shard.
pub fn run(
    shard: &mut Shard,
    plan: &[Chunk],
    peers: &Peers,
) -> std::result::Result<Option<Tensor>, Fault> {
    let Shard { weights, model, layout, cache, is_first } = shard;
    weights.run(plan.iter().map(|chunk| chunk.tokens.len()).sum(), || {
        cache.make_room(plan)?;
        let (pass, device) = (Pass::new(weights, model, plan)?, weights.place.device);
        let mut x = peers.sum(is_first.then(|| pass.embed(plan, layout)).transpose()?, device)?;
        for (index, block) in layout.blocks.iter().enumerate() {
            _ = x.f_add_(&peers.sum(Some(pass.attention(&x, block, index, cache)?), device)?)?;
            _ = x.f_add_(&peers.sum(Some(pass.mlp(&x, block)?), device)?)?;
        }
        if *is_first { score(weights, model, layout, plan, &x) } else { Ok(None) }
    })
}

fn score(
    weights: &Weights,
    model: &Architecture,
    layout: &Layout,
    plan: &[Chunk],
    x: &Tensor,
) -> Result<Option<Tensor>> {
    let Weights { layers, place, .. } = weights;
    let (mut rows, mut end) = (Vec::new(), 0);
    for chunk in plan {
        end += chunk.tokens.len();
        rows.extend(end - chunk.logits..end);
    }
    if rows.is_empty() {
        return Ok(None);
    }
    let (x, segments) = (
        x.f_index_select(0, &place.indices(rows)?)?,
        weights.segments(plan.iter().map(|chunk| (chunk.adapter, chunk.logits)))?,
    );
    let x = layers[layout.final_norm].norm(&x, model.norm_epsilon, &segments)?;
    layers[layout.head].linear(&x, &segments).map(Some)
}

impl<'a> Pass<'a> {
    fn new(weights: &'a Weights, model: &'a Architecture, plan: &[Chunk]) -> Result<Self> {
        let place = weights.place;
        let mut accesses = HashMap::new();
        for window in model.layers.iter().map(|layer| layer.window) {
            if let Entry::Vacant(entry) = accesses.entry(window) {
                entry.insert(Access::new(plan, window, model.heads / model.kv_heads, place)?);
            }
        }
        Ok(Self {
            weights,
            segments: weights
                .segments(plan.iter().map(|chunk| (chunk.adapter, chunk.tokens.len())))?,
            model,

            rotation: model
                .rope
                .as_ref()
                .map(|rope| Rotation::new(rope, plan, place))
                .transpose()?,
            accesses,
        })
    }

    fn embed(&self, plan: &[Chunk], layout: &Layout) -> Result<Tensor> {
        let Weights { modules, layers, .. } = self.weights;
        let ids: Vec<usize> =
            plan.iter().flat_map(|chunk| &chunk.tokens).map(|&id| id as usize).collect();
        let mut x = layers[modules.embedding].embed(&ids, &self.segments)?;
        if let Some(table) = layout.positions {
            let positions: Vec<usize> =
                plan.iter().flat_map(|chunk| chunk.start..chunk.end()).collect();
            _ = x.f_add_(&layers[table].embed(&positions, &self.segments)?)?;
        }
        Ok(x)
    }

    fn linear(&self, module: ModuleId, x: &Tensor) -> Result<Tensor> {
        self.weights.layers[module].linear(x, &self.segments)
    }

    fn linear_each(&self, modules: &[ModuleId], x: &Tensor) -> Result<Vec<Tensor>> {
        let layers = Vec::from_iter(modules.iter().map(|&module| &self.weights.layers[module]));
        Layer::linear_each(&layers, x, &self.segments)
    }

    fn norm(&self, module: ModuleId, x: &Tensor) -> Result<Tensor> {
        self.weights.layers[module].norm(x, self.model.norm_epsilon, &self.segments)
    }

    fn attention(
        &self,
        x: &Tensor,
        block: &Block,
        index: usize,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let (model, x) = (self.model, self.norm(block.attention_norm, x)?);
        let qkv = match block.qkv[..] {
            [fused] => self
                .linear(fused, &x)?
                .f_chunk(3, 1)?
                .iter()
                .map(Tensor::f_contiguous)
                .collect::<Result<_>>()?,
            _ => self.linear_each(&block.qkv, &x)?,
        };
        let heads = |flat: &Tensor| flat.f_view([flat.size2()?.0, -1, model.head_size as i64]);
        let (mut queries, mut keys, values) = (heads(&qkv[0])?, heads(&qkv[1])?, heads(&qkv[2])?);
        if let Some([query_norm, key_norm]) = block.qk_norms {
            (queries, keys) = (self.norm(query_norm, &queries)?, self.norm(key_norm, &keys)?);
        }
        if let Some(rotation) = &self.rotation {
            (queries, keys) = (rotation.apply(queries)?, rotation.apply(keys)?);
        }

        let layer = model.layers[index];
        let mixed = cache.attend(
            index,
            [&queries, &keys, &values],
            &self.accesses[&layer.window],
            layer.scale,
        )?;
        self.linear(block.attention_output, &mixed)
    }

    fn mlp(&self, x: &Tensor, block: &Block) -> Result<Tensor> {
        let x = self.norm(block.mlp_norm, x)?;
        let mut inputs = self
            .linear_each(&Vec::from_iter(block.gate.into_iter().chain([block.up])), &x)?
            .into_iter();
        let (mut inner, gated) = (inputs.next().unwrap_or_default(), inputs.next());
        match (gated, self.weights.place.isa, self.model.activation) {
            (Some(gated), Some(isa), Activation::Silu) => {
                kernels::gate_with_silu(isa, floats_mut(&mut inner)?, floats(&gated)?)
            }
            (gated, _, activation) => {
                inner =
                    gated.iter().try_fold(activate(inner, activation)?, |mut gates, gated| {
                        gates.f_mul_(gated)
                    })?
            }
        }
        self.linear(block.down, &inner)
    }
}

/// Turns each pair of a head's two halves by its token's angle.
struct Rotation {
    cosines: Tensor,
    /// Negative in the first half.
    sines: Tensor,
    half: i64,
    isa: Option<Isa>,
}

impl Rotation {
    fn new(rope: &Rope, plan: &[Chunk], place: Place) -> Result<Self> {
        let (mut angles, mut half) = (Vec::new(), 0);
        for chunk in plan {
            for position in chunk.start..chunk.end() {
                // As if the prompt had run whole, and each later token by itself.
                let frequencies = rope.frequencies(chunk.prompt_length.max(position + 1));
                for sign in [-1.0, 1.0] {
                    angles.extend(frequencies.iter().map(|each| sign * position as f32 * each));
                }
                half = frequencies.len() as i64;
            }
        }
        let angles =
            Tensor::f_from_slice(&angles)?.f_to_device(place.device)?.f_view([-1, 1, 2 * half])?;
        let finish =
            |wave: Tensor| wave.f_mul_scalar(f64::from(rope.amplitude))?.f_to_kind(place.kind);
        Ok(Self {
            cosines: finish(angles.f_cos()?)?,
            sines: finish(angles.f_sin()?)?,
            half,
            isa: place.isa,
        })
    }

    fn apply(&self, mut heads: Tensor) -> Result<Tensor> {
        let Some(isa) = self.isa else {
            return heads
                .f_mul(&self.cosines)?
                .f_addcmul_(&heads.f_roll([self.half], [2])?, &self.sines);
        };
        let waves = [floats(&self.cosines)?, floats(&self.sines)?];
        kernels::rotate(isa, floats_mut(&mut heads)?, 2 * self.half as usize, waves);
        Ok(heads)
    }
}

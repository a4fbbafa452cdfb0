//! One forward pass of a decoder, for every family.

use std::collections::{HashMap, hash_map::Entry};

use tch::Tensor;

use super::{
    Shard,
    attention::{self, Group, KvCache},
};
use crate::{
    checkpoint::{
        ModuleId,
        decoder::{Architecture, Block, Layout, Rope},
    },
    engine::{
        Fault, Weights,
        layer::{Place, Result, activate},
        peers::Peers,
        segments::Segments,
    },
    schedule::Chunk,
};

struct Pass<'a> {
    weights: &'a Weights,
    model: &'a Architecture,
    segments: Segments<'a>,
    /// Where each token's key and value go.
    slots: Tensor,
    rotation: Option<Rotation>,
    /// By sliding window.
    groups: HashMap<Option<usize>, Vec<Group>>,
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
        let mut groups = HashMap::new();
        for window in model.layers.iter().map(|layer| layer.window) {
            if let Entry::Vacant(entry) = groups.entry(window) {
                entry.insert(attention::group(plan, window, model.heads / model.kv_heads, place)?);
            }
        }
        let slots =
            plan.iter().flat_map(|chunk| (chunk.start..chunk.end()).map(|at| chunk.slot(at)));
        Ok(Self {
            weights,
            segments: weights
                .segments(plan.iter().map(|chunk| (chunk.adapter, chunk.tokens.len())))?,
            model,
            slots: place.indices(slots)?,
            rotation: model
                .rope
                .as_ref()
                .map(|rope| Rotation::new(rope, plan, place))
                .transpose()?,
            groups,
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
            [fused] => self.linear(fused, &x)?.f_chunk(3, 1)?,
            _ => block.qkv.iter().map(|&module| self.linear(module, &x)).collect::<Result<_>>()?,
        };
        let heads = |flat: &Tensor| flat.f_unflatten(1, [-1, model.head_size as i64]);
        let (mut queries, mut keys, values) = (heads(&qkv[0])?, heads(&qkv[1])?, heads(&qkv[2])?);
        if let Some([query_norm, key_norm]) = block.qk_norms {
            (queries, keys) = (self.norm(query_norm, &queries)?, self.norm(key_norm, &keys)?);
        }
        if let Some(rotation) = &self.rotation {
            (queries, keys) = (rotation.apply(&queries)?, rotation.apply(&keys)?);
        }
        cache.write(index, &self.slots, &keys, &values)?;
        let layer = model.layers[index];
        let mixed = cache.attend(index, &queries, &self.groups[&layer.window], layer.scale)?;
        self.linear(block.attention_output, &mixed)
    }

    fn mlp(&self, x: &Tensor, block: &Block) -> Result<Tensor> {
        let x = self.norm(block.mlp_norm, x)?;
        let mut inner =
            activate(self.linear(block.gate.unwrap_or(block.up), &x)?, self.model.activation)?;
        if block.gate.is_some() {
            _ = inner.f_mul_(&self.linear(block.up, &x)?)?;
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
        Ok(Self { cosines: finish(angles.f_cos()?)?, sines: finish(angles.f_sin()?)?, half })
    }

    fn apply(&self, heads: &Tensor) -> Result<Tensor> {
        heads.f_mul(&self.cosines)?.f_addcmul_(&heads.f_roll([self.half], [2])?, &self.sines)
    }
}

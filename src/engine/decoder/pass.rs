//! One shard's part of a step of generation.

use std::collections::{HashMap, hash_map::Entry};

use berth_core::plan::Chunk;
use tch::Tensor;

use super::attention::{Access, KvCache};
use crate::{
    all_reduce::AllReduce, options::Result, pass::Pass, rotation::Position, weights::Weights,
};

/// One device's part of a decoder.
pub struct DecoderShard {
    pub weights: Weights,
    pub cache: KvCache,
}

impl DecoderShard {
    /// The logits that the plan wants, if it wants any and this is the first shard.
    pub fn step(&mut self, plan: &[Chunk], all_reduce: &AllReduce) -> Result<Option<Tensor>> {
        let Self { weights, cache } = self;
        let ids =
            Vec::from_iter(plan.iter().flat_map(|chunk| &chunk.tokens).map(|&id| id as usize));
        let positions = Vec::from_iter(plan.iter().flat_map(positions));
        let is_first = weights.shard.index == 0;
        weights.run(ids.len(), || {
            cache.make_room(plan)?;
            let segments =
                weights.segments(plan.iter().map(|chunk| (chunk.adapter, chunk.tokens.len())))?;
            let pass = Pass::new(weights, segments, &positions, all_reduce)?;
            let embedded = is_first.then(|| pass.embed(&ids, &[], &positions)).transpose()?;
            let mut x = all_reduce.sum(embedded, weights.options.device)?;
            let mut accesses = HashMap::new();
            for (index, block) in weights.spec.blocks.iter().enumerate() {
                let attention = &block.attention;
                let sharing = attention.heads / attention.kv_heads;
                let access = match accesses.entry((attention.window, sharing)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(Access::new(plan, attention.window, sharing, weights.options)?)
                    }
                };
                let attend = |qkv: [&Tensor; 3]| cache.attend(index, qkv, access, attention.scale);
                x = pass.block(x, block, attend)?;
            }
            if is_first { logits(weights, plan, &x) } else { Ok(None) }
        })
    }
}

/// As if the prompt had run whole, and each later token by itself.
fn positions(chunk: &Chunk) -> impl Iterator<Item = Position> {
    (chunk.start..chunk.end())
        .map(|index| Position { index, length: chunk.prefill_length.max(index + 1) })
}

fn logits(weights: &Weights, plan: &[Chunk], x: &Tensor) -> Result<Option<Tensor>> {
    let Weights { spec, layers, options, .. } = weights;
    let mut rows = Vec::new();
    let mut end = 0;
    for chunk in plan {
        end += chunk.tokens.len();
        rows.extend(end - chunk.logits..end);
    }
    if rows.is_empty() {
        return Ok(None);
    }
    let segments = weights.segments(plan.iter().map(|chunk| (chunk.adapter, chunk.logits)))?;
    let mut x = x.f_index_select(0, &options.indices(rows)?)?;
    if let Some(norm) = spec.final_norm {
        x = layers[norm].norm(&x, &segments)?;
    }
    layers[spec.modules.lm_head].linear(&x, &segments).map(Some)
}

//! The blocks of a step of generation, by libtorch.

use std::collections::{HashMap, hash_map::Entry};

use berth_core::plan::Chunk;
use tch::Tensor;

use super::attention::Access;
use crate::{kv_cache::KvCache, options::Result, pass::Pass, rotation::Position, weights::Weights};

pub fn run_blocks(
    weights: &Weights,
    pass: &Pass<'_>,
    cache: &KvCache,
    chunks: &[Chunk],
    mut x: Tensor,
) -> Result<Tensor> {
    let mut accesses = HashMap::new();
    for (index, block) in weights.spec.blocks.iter().enumerate() {
        let (group, cache) = cache.of_layer(index);
        let attention = &block.attention;
        let sharing = attention.heads / attention.kv_heads;
        let access = match accesses.entry((group, attention.window, sharing)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(Access::new(chunks, group, attention.window, sharing, weights.options)?)
            }
        };
        x = pass.block(x, block, |qkv| access.attend(cache, qkv, attention.scale))?;
    }
    Ok(x)
}

/// As if the prompt had run whole, and each later token by itself.
pub fn positions(chunk: &Chunk) -> impl Iterator<Item = Position> {
    (chunk.start..chunk.end())
        .map(|index| Position { index, length: chunk.prefill_length.max(index + 1) })
}

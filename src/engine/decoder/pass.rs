//! The blocks of a step of generation, by libtorch.

use std::collections::{HashMap, hash_map::Entry};

use berth_core::plan::Chunk;
use tch::Tensor;

use super::attention::Access;
use crate::{options::Result, pass::Pass, rotation::Position, weights::Weights};

pub fn run_blocks(
    weights: &Weights,
    pass: &Pass<'_>,
    caches: &[Tensor],
    chunks: &[Chunk],
    mut x: Tensor,
) -> Result<Tensor> {
    let mut accesses = HashMap::new();
    for (block, cache) in weights.spec.blocks.iter().zip(caches) {
        let attention = &block.attention;
        let sharing = attention.heads / attention.kv_heads;
        let access = match accesses.entry((attention.window, sharing)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(Access::new(chunks, attention.window, sharing, weights.options)?)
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

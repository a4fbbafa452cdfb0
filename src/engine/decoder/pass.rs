//! The blocks of a step of generation, by libtorch.

use std::collections::{HashMap, hash_map::Entry};

use berth_checkpoint::spec::AttentionSpec;
use berth_core::plan::Chunk;
use tch::Tensor;

use super::attention::Access;
use crate::{
    attend::Scoring,
    delta_net,
    kv_cache::KvCache,
    options::Result,
    pass::{Embedded, Pass, Past},
    rotation::Position,
    weights::Weights,
};

pub fn run_blocks(
    weights: &Weights,
    pass: &Pass<'_>,
    cache: &KvCache,
    chunks: &[Chunk],
    embedded: Embedded,
) -> Result<Tensor> {
    let mut accesses = HashMap::new();
    let attend = &mut |layer, attention: &AttentionSpec, qkv: [&Tensor; 3]| {
        let (group, cache) = cache.of_layer(layer);
        let sharing = attention.heads / attention.kv_heads;
        let access = match accesses.entry((group, attention.window, sharing)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(Access::new(chunks, group, attention.window, sharing, weights.options)?)
            }
        };
        access.attend(cache, qkv, &Scoring::new(weights, attention)?)
    };
    let recurrences = &delta_net::of_chunks(chunks);
    pass.run(embedded, Past { attend, recurrences, states: Some(&cache.states) })
}

/// As if the prompt had run whole, and each later token by itself.
pub fn positions(chunk: &Chunk) -> impl Iterator<Item = Position> {
    (chunk.start..chunk.end())
        .map(|index| Position { index, length: chunk.prefill_length.max(index + 1) })
}

//! What cross-attention reads. A source is encoded once, and its keys and values go into the KV cache.

use berth_checkpoint::spec::{AttentionSpec, Body};
use berth_core::plan::Chunk;
use tch::Tensor;

use crate::{
    all_reduce::AllReduce, cpu, kv_cache::KvCache, options::Result, tower, weights::Weights,
};

/// Those that are new.
pub fn store(
    weights: &Weights,
    cache: &KvCache,
    chunks: &[Chunk],
    all_reduce: &AllReduce,
) -> Result<()> {
    let new = chunks.iter().filter_map(|chunk| Some((chunk.adapter, chunk.new_source()?)));
    let new = Vec::from_iter(new);
    let Some(tower) = weights.spec.source_tower().filter(|_| !new.is_empty()) else {
        return Ok(());
    };
    let inputs =
        Vec::from_iter(new.iter().map(|(adapter, cached)| (*adapter, &cached.source.input)));
    let states = tower::encode(weights, tower, &inputs, all_reduce)?.last;
    let segments =
        weights.segments(new.iter().map(|(adapter, cached)| (*adapter, cached.source.length)))?;
    let slots = new
        .iter()
        .flat_map(|(_, cached)| (0..cached.source.length).map(|row| cached.table.slot(row)));
    let slots = Vec::from_iter(slots);
    let indices = weights.options.indices(slots.iter().copied())?;
    for (branch, layer) in weights.spec.stack.branches_with_places() {
        let Body::Attention(AttentionSpec { cross: Some(cross), head_size, .. }) = &branch.body
        else {
            continue;
        };
        let [keys, values] =
            [0, 1].map(|part| weights.linear(cross.modules[part], &states, &segments));
        let (_, part) = cache.of_layer(layer);
        if weights.cpu.is_some() {
            cpu::store(part, &slots, [&keys?, &values?])?;
        } else {
            let both =
                Tensor::f_stack(&[keys?, values?], 1)?.f_unflatten(2, [-1, *head_size as i64])?;
            _ = part.shallow_clone().f_index_copy_(0, &indices, &both)?;
        }
    }
    Ok(())
}

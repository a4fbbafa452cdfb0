//! What cross-attention reads. A source is encoded once, and its keys and values go into the KV cache.

use std::sync::Arc;

use berth_checkpoint::spec::{AttentionSpec, Body};
use berth_core::{
    cache::{BLOCK_TOKENS, CacheLayout, Table},
    media::{Source, TowerInput},
    plan::{CachedSource, Chunk},
};
use tch::Tensor;

use super::pass::{Cached, positions};
use crate::{
    all_reduce::AllReduce,
    cpu,
    kv_cache::KvCache,
    options::Result,
    pass::{self, Embedded},
    tower,
    weights::Weights,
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

/// The last block's states for texts that the decoder reads one token behind the encoder, as BART's
/// classifier has it. Each text has its adapter.
pub fn reread<'a>(
    weights: &Weights,
    texts: impl Iterator<Item = (u64, &'a [u32])>,
) -> Result<Tensor> {
    let spec = &weights.spec;
    let mut blocks = 0..;
    let mut chunks = Vec::new();
    for (adapter, ids) in texts {
        let mut table = || Table::new(blocks.by_ref().take(ids.len().div_ceil(BLOCK_TOKENS)));
        let source =
            Arc::new(Source { input: TowerInput::Tokens(ids.to_vec()), length: ids.len() });
        chunks.push(Chunk {
            adapter,
            tokens: spec.start_token.iter().chain(ids).copied().take(ids.len()).collect(),
            tables: vec![table()],
            source: Some(CachedSource { source, table: table(), is_new: true }),
            ..Chunk::default()
        });
    }
    let layout = CacheLayout::new(&spec.cached_layers(), spec.max_length, spec.max_length);
    let cache = &KvCache::for_one_pass(layout, blocks.start, weights.options)?;
    let all_reduce = &AllReduce::default();
    store(weights, cache, &chunks, all_reduce)?;
    let segments =
        &weights.segments(chunks.iter().map(|chunk| (chunk.adapter, chunk.tokens.len())))?;
    let positions = &positions(spec, &chunks);
    let ids = weights
        .options
        .indices(chunks.iter().flat_map(|chunk| &chunk.tokens).map(|&id| id as usize))?;
    let x = pass::embed(weights, &spec.stack, segments, &ids, &[], positions)?;
    let blocks = Cached { weights, cache, chunks: &chunks, segments, positions, all_reduce };
    blocks.run(Embedded { x, block_inputs: None }, 0..spec.stack.branches.len())
}

//! An encoder-decoder as an encoder: both stacks read each text, with a cache for that one pass.

use std::sync::Arc;

use berth_core::{
    cache::{BLOCK_TOKENS, CacheLayout, Table},
    media::{Source, TowerInput},
    plan::{CachedSource, Chunk},
};
use tch::Tensor;

use super::{
    pass::{Cached, positions},
    sources,
};
use crate::{
    all_reduce::AllReduce,
    kv_cache::KvCache,
    options::Result,
    pass::{self, Embedded},
    weights::Weights,
};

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
    sources::store(weights, cache, &chunks, all_reduce)?;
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

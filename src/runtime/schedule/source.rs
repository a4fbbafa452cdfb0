//! The blocks that hold the keys and values of a sequence's source. Sequences with the same source
//! share them through the prefix cache.

use std::sync::Arc;

use berth_core::{
    cache::{BLOCK_TOKENS, BlockId, Table},
    media::Source,
    plan::CachedSource,
};

use super::{
    blocks::Blocks,
    prefix::{Content, Prefix},
    sequence::Sequence,
};

/// In a key, in place of a group of layers.
const SOURCE: usize = usize::MAX;

fn key(root: Prefix, block: usize) -> (Prefix, Content, usize) {
    (root, Content { tokens: [block as u32; BLOCK_TOKENS], ..Content::default() }, SOURCE)
}

impl<T> Sequence<T> {
    /// Its salt must be this source's own.
    pub fn set_source(&mut self, source: Arc<Source>) {
        self.source = Some(CachedSource { source, table: Table::default(), is_new: true });
    }

    pub fn source_length(&self) -> Option<usize> {
        self.source.as_ref().map(|cached| cached.source.length)
    }

    pub fn source_blocks(&self) -> usize {
        self.source_length().unwrap_or(0).div_ceil(BLOCK_TOKENS)
    }

    /// If the cache has all of them.
    fn find_source(&self, blocks: &Blocks) -> Option<Vec<BlockId>> {
        (0..self.source_blocks())
            .map(|block| Some(blocks.pool.get(&key(self.root, block))?.0))
            .collect()
    }

    /// How many blocks would come into use for it.
    pub(super) fn source_needs(&self, blocks: &Blocks) -> usize {
        let idle =
            |found: Vec<BlockId>| found.into_iter().filter(|&id| blocks.pool.is_idle(id)).count();
        self.find_source(blocks).map_or(self.source_blocks(), idle)
    }

    /// The pool must have as many as it needs.
    pub(super) fn take_source(&mut self, blocks: &mut Blocks) {
        let found = self.find_source(blocks);
        let count = self.source_blocks();
        let Some(cached) = &mut self.source else { return };
        cached.is_new = found.is_none();
        cached.table = match found {
            Some(found) => Table::new(found.into_iter().inspect(|&id| blocks.pool.share(id))),
            None => Table::new((0..count).filter_map(|_| blocks.pool.allocate())),
        };
    }

    /// After a pass, which has encoded it if nothing had.
    pub(super) fn publish_source(&mut self, blocks: &mut Blocks) {
        let Some(cached) = self.source.as_mut().filter(|cached| cached.is_new) else { return };
        cached.is_new = false;
        if blocks.pool.room.idle_limit > 0 {
            for (block, &id) in cached.table.blocks.iter().enumerate() {
                blocks.pool.publish(id, key(self.root, block), self.root);
            }
        }
    }

    pub(super) fn release_source(&mut self, blocks: &mut Blocks) {
        if let Some(cached) = &mut self.source {
            blocks.pool.release(&std::mem::take(&mut cached.table).blocks);
        }
    }
}

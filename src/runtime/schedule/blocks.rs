//! Which blocks of the KV cache are in use, and which finished prefixes are still in them.

use std::sync::Arc;

use berth_core::cache::{BLOCK_TOKENS, BlockId, CacheLayout, Table};

use super::{
    pool::{Pool, Room},
    prefix::{Content, Prefix},
    states::StatePool,
};

/// What came before a block, its content, and its group of layers.
type Key = (Prefix, Content, usize);

/// The start of a sequence that need not be computed.
pub struct Cached {
    pub tokens: usize,
    pub tables: Vec<Table>,
    pub prefix: Prefix,
    /// The slot of the recurrent state after them.
    pub state: Option<usize>,
    /// How many there would be if no state were needed.
    pub shared: usize,
}

pub struct Blocks {
    pub layout: Arc<CacheLayout>,
    /// A block's value is the prefix that ends with it.
    pub pool: Pool<Key, Prefix>,
    /// It has no room unless the model is recurrent.
    pub states: StatePool,
    serial: u64,
}

impl Blocks {
    pub fn new(layout: Arc<CacheLayout>, blocks: Room, states: Room) -> Self {
        Self { layout, pool: Pool::new(blocks), states: Pool::new(states), serial: 0 }
    }

    pub fn has_states(&self) -> bool {
        self.states.room.capacity > 0
    }

    /// The longest start of `tokens` for which every group still has all that it would read.
    pub fn find(&self, root: Prefix, tokens: &[Content]) -> Cached {
        let groups = &self.layout.groups;
        let mut prefixes = vec![root];
        let mut unbroken_from = vec![0; groups.len()];
        let mut count = 0;
        while let index = prefixes.len() - 1
            && let Some(&block) = tokens.get(index)
            && let Some((_, longer)) = self.pool.get(&(prefixes[index], block, 0))
        {
            let mut is_whole = !self.has_states() || self.states.get(&longer).is_some();
            for (number, group) in groups.iter().enumerate().skip(1) {
                if self.pool.get(&(prefixes[index], block, number)).is_none() {
                    unbroken_from[number] = index + 1;
                }
                is_whole &= unbroken_from[number] <= group.first_block((index + 1) * BLOCK_TOKENS);
            }
            if is_whole {
                count = index + 1;
            }
            prefixes.push(longer);
        }
        let table = |number: usize| {
            let first = groups[number].first_block(count * BLOCK_TOKENS);
            let found = (first..count)
                .filter_map(|index| self.pool.get(&(prefixes[index], tokens[index], number)));
            Table { first, blocks: found.map(|(id, _)| id).collect() }
        };
        Cached {
            tokens: count * BLOCK_TOKENS,
            tables: (0..groups.len()).map(table).collect(),
            prefix: prefixes[count],
            state: self.states.get(&prefixes[count]).map(|(slot, ())| slot),
            shared: (prefixes.len() - 1) * BLOCK_TOKENS,
        }
    }

    /// Offers each group's block that is now full to other sequences. Returns the prefix that ends
    /// with them, which lasts as long as the first group's does. `None` if nothing is kept.
    pub fn publish(
        &mut self,
        ids: impl Iterator<Item = BlockId>,
        prefix: Prefix,
        tokens: Content,
    ) -> Option<Prefix> {
        if self.pool.room.idle_limit == 0 {
            return None;
        }
        self.serial += 1;
        let mut first = None;
        for (group, id) in ids.enumerate() {
            let longer =
                self.pool.publish(id, (prefix, tokens, group), Prefix::Serial(self.serial));
            first.get_or_insert(longer);
        }
        first
    }
}

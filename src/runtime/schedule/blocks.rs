//! Which blocks of the KV cache are in use, and which finished prefixes are still in them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use berth_core::cache::{BLOCK_TOKENS, BlockId, CacheLayout, Table};

/// The SHA-256 of what a caller gave to keep its prompts apart, or else zeros.
pub type Salt = [u8; 32];

/// Everything that came before a block. Keys are compared whole, so no hash can cross callers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// Nothing, under one adapter's weights, one set of position frequencies and one salt.
    Empty { adapter: u64, frequencies: usize, salt: Salt },
    /// A number that is never given twice, so what follows an evicted block matches nothing.
    Serial(u64),
}

/// What came before a block, its tokens, and its group of layers.
type Key = (Prefix, [u32; BLOCK_TOKENS], usize);

/// The start of a sequence that need not be computed.
pub struct Cached {
    pub tokens: usize,
    pub tables: Vec<Table>,
    pub prefix: Prefix,
}

#[derive(Default)]
struct Block {
    users: usize,
    key: Option<Key>,
    idle_since: u64,
}

pub struct Blocks {
    pub layout: Arc<CacheLayout>,
    capacity: usize,
    /// The cache grows only while fewer blocks than this are kept for their prefixes alone.
    idle_limit: usize,
    all: Vec<Block>,
    free: Vec<BlockId>,
    idle: BTreeMap<u64, BlockId>,
    by_key: HashMap<Key, (BlockId, Prefix)>,
    clock: u64,
}

impl Blocks {
    pub fn new(layout: Arc<CacheLayout>, capacity: usize, idle_limit: usize) -> Self {
        Self {
            layout,
            capacity,
            idle_limit,
            all: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
        }
    }

    pub fn in_use(&self) -> usize {
        self.all.len() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    pub fn allocate(&mut self) -> Option<BlockId> {
        let may_grow = self.all.len() < self.capacity && self.idle.len() <= self.idle_limit;
        let id = match self.free.pop() {
            Some(id) => id,
            None if may_grow => {
                self.all.push(Block::default());
                self.all.len() - 1
            }
            None => self.idle.pop_first()?.1,
        };
        if let Some(key) = std::mem::take(&mut self.all[id]).key {
            self.by_key.remove(&key);
        }
        self.all[id].users = 1;
        Some(id)
    }

    /// The longest start of `tokens` for which every group still has all that it would read.
    pub fn find(&self, root: Prefix, tokens: &[[u32; BLOCK_TOKENS]]) -> Cached {
        let groups = &self.layout.groups;
        let mut prefixes = vec![root];
        let mut unbroken_from = vec![0; groups.len()];
        let mut count = 0;
        while let index = prefixes.len() - 1
            && let Some(&block) = tokens.get(index)
            && let Some(&(_, longer)) = self.by_key.get(&(prefixes[index], block, 0))
        {
            let mut is_whole = true;
            for (number, group) in groups.iter().enumerate().skip(1) {
                if !self.by_key.contains_key(&(prefixes[index], block, number)) {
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
            let id = |index: usize| self.by_key[&(prefixes[index], tokens[index], number)].0;
            Table { first, blocks: (first..count).map(id).collect() }
        };
        let tables = (0..groups.len()).map(table).collect();
        Cached { tokens: count * BLOCK_TOKENS, tables, prefix: prefixes[count] }
    }

    pub fn is_idle(&self, id: BlockId) -> bool {
        self.all[id].users == 0
    }

    pub fn share(&mut self, id: BlockId) {
        if self.is_idle(id) {
            self.idle.remove(&self.all[id].idle_since);
        }
        self.all[id].users += 1;
    }

    /// Offers each group's block that is now full to other sequences. Returns the prefix that ends
    /// with them, which lasts as long as the first group's does.
    pub fn publish(
        &mut self,
        ids: impl Iterator<Item = BlockId>,
        prefix: Prefix,
        tokens: [u32; BLOCK_TOKENS],
    ) -> Prefix {
        if self.idle_limit == 0 {
            return prefix;
        }
        self.clock += 1;
        for (group, id) in ids.enumerate() {
            self.by_key.entry((prefix, tokens, group)).or_insert_with_key(|key| {
                self.all[id].key = Some(*key);
                (id, Prefix::Serial(self.clock))
            });
        }
        self.by_key[&(prefix, tokens, 0)].1
    }

    /// The last is released first, so that a prefix outlives what follows it.
    pub fn release(&mut self, ids: &[BlockId]) {
        for &id in ids.iter().rev() {
            let block = &mut self.all[id];
            block.users -= 1;
            if block.users == 0 && block.key.is_some() {
                self.clock += 1;
                block.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            } else if block.users == 0 {
                self.free.push(id);
            }
        }
    }
}

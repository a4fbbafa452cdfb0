//! Which blocks of the KV cache are in use, and which finished prefixes are still in them.

use std::collections::{BTreeMap, HashMap};

use berth_core::plan::{BLOCK_TOKENS, BlockId};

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

type Key = (Prefix, [u32; BLOCK_TOKENS]);

#[derive(Default)]
struct Block {
    users: usize,
    key: Option<Key>,
    idle_since: u64,
}

#[derive(Default)]
pub struct Blocks {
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
    pub fn new(capacity: usize, idle_limit: usize) -> Self {
        Self { capacity, idle_limit, ..Self::default() }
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

    /// The block that holds `tokens` after `prefix`, and the prefix that ends with it.
    pub fn find(&self, prefix: Prefix, tokens: [u32; BLOCK_TOKENS]) -> Option<(BlockId, Prefix)> {
        self.by_key.get(&(prefix, tokens)).copied()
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

    /// Offers a block that is now full to other sequences. Returns the prefix that ends with it.
    pub fn publish(&mut self, id: BlockId, prefix: Prefix, tokens: [u32; BLOCK_TOKENS]) -> Prefix {
        if self.idle_limit == 0 {
            return prefix;
        }
        self.clock += 1;
        let published = self.by_key.entry((prefix, tokens)).or_insert_with(|| {
            self.all[id].key = Some((prefix, tokens));
            (id, Prefix::Serial(self.clock))
        });
        published.1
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

//! One step of generation, as the scheduler gives it to the engine.

use crate::sampling::Pick;

/// The id that stands for no adapter.
pub const BASE: u64 = 0;

pub const BLOCK_TOKENS: usize = 16;

pub type BlockId = usize;

/// What no plan exceeds.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub cache_blocks: usize,
    pub max_length: usize,
    pub sequences: usize,
}

pub struct Plan {
    /// Those of one token, less any draft, come first. Within each kind, an adapter's are together.
    pub chunks: Vec<Chunk>,
    /// One for each token that needs logits, in the chunks' order.
    pub picks: Vec<Pick>,
}

/// One sequence's part of a forward pass.
#[derive(Debug, Default)]
pub struct Chunk {
    pub adapter: u64,
    /// The position of the first of `tokens`.
    pub start: usize,
    pub tokens: Vec<u32>,
    /// How many of the last tokens are guesses, which count only if the picks before them agree.
    pub drafted: usize,
    /// Its one token is a stand-in for this pick of the step before, which has not finished.
    pub awaited: Option<usize>,
    /// How many tokens count as computed in one piece, where a rope depends on that.
    pub prefill_length: usize,
    /// They hold every position up to the last of `tokens`, but for those that no layer still reads.
    pub blocks: Vec<BlockId>,
    /// How many of the last tokens need logits.
    pub logits: usize,
    /// The scheduler's number for its sequence.
    pub sequence: u64,
}

impl Plan {
    pub fn tokens(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.tokens.len()).sum()
    }
}

impl Chunk {
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }

    /// The row of the KV cache that holds a position.
    pub fn slot(&self, position: usize) -> usize {
        self.blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
    }
}

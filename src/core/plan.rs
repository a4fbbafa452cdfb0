//! One step of generation, as the scheduler gives it to the engine.

/// The id that stands for no adapter.
pub const BASE: u64 = 0;

pub const BLOCK_TOKENS: usize = 16;

pub type BlockId = usize;

/// One sequence's part of a forward pass.
#[derive(Debug)]
pub struct Chunk {
    pub adapter: u64,
    /// The position of the first of `tokens`.
    pub start: usize,
    pub tokens: Vec<u32>,
    /// How many tokens count as computed in one piece, where a rope depends on that.
    pub prefill_length: usize,
    /// They hold every position up to the last of `tokens`.
    pub blocks: Vec<BlockId>,
    /// How many of the last tokens need logits.
    pub logits: usize,
    /// Its place among the running sequences.
    pub sequence: usize,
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

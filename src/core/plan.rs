//! One step of generation, as the scheduler gives it to the engine.

use std::sync::Arc;

use crate::{
    cache::{CacheLayout, Table},
    sampling::Pick,
};

/// The id that stands for no adapter.
pub const BASE: u64 = 0;

/// What no plan exceeds.
#[derive(Clone)]
pub struct Capacity {
    pub layout: Arc<CacheLayout>,
    pub cache_blocks: usize,
    /// How many recurrent states there is room for.
    pub state_slots: usize,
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
    /// By group of layers. Each has every position that those read, up to the last of `tokens`.
    pub tables: Vec<Table>,
    pub states: StateSlots,
    /// How many of the last tokens need logits.
    pub logits: usize,
    /// The scheduler's number for its sequence.
    pub sequence: u64,
}

/// Where a chunk's recurrent layers find their state, and leave it. A slot is written once and then
/// only read, so a pass that fails, or a guess that is wrong, spoils nothing.
#[derive(Debug, Default)]
pub struct StateSlots {
    /// `None` at a sequence's start.
    pub from: Option<usize>,
    /// After so many of the sequence's tokens, the state goes to this slot.
    pub saves: Vec<(usize, usize)>,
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

    /// The rows of the KV cache that a group's layers put its tokens in.
    pub fn slots(&self, group: usize) -> impl Iterator<Item = usize> {
        (self.start..self.end()).map(move |position| self.tables[group].slot(position))
    }
}

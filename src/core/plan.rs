//! One step of generation, as the scheduler gives it to the engine.

use std::sync::Arc;

use crate::{
    cache::{BlockId, CacheLayout, Table},
    media::{PromptImage, Source},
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
    /// Each pair is a block, and another that is to start as a copy of it.
    pub copies: Vec<[BlockId; 2]>,
    pub source: Option<CachedSource>,
    /// All of its sequence's, in order. A chunk never ends within one.
    pub images: Arc<[PromptImage]>,
    /// How many of the last tokens need logits.
    pub logits: usize,
    /// The scheduler's number for its sequence.
    pub sequence: u64,
    /// Which of that sequence's beams it is for. They all take part in a pass, side by side.
    pub beam: usize,
}

/// Where the KV cache has the keys and values of a chunk's source.
#[derive(Debug, Clone)]
pub struct CachedSource {
    pub source: Arc<Source>,
    pub table: Table,
    /// This pass has yet to put them there.
    pub is_new: bool,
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

    /// If this pass has to encode it.
    pub fn new_source(&self) -> Option<&CachedSource> {
        self.source.as_ref().filter(|cached| cached.is_new)
    }

    /// Its tokens, and the rows of a source that is encoded with them.
    pub fn work(&self) -> usize {
        self.tokens.len() + self.new_source().map_or(0, |cached| cached.source.length)
    }

    /// Those that some of its tokens stand for.
    pub fn own_images(&self) -> impl Iterator<Item = &PromptImage> {
        self.images.iter().filter(|image| (self.start + 1..=self.end()).contains(&image.tokens.end))
    }

    /// The rows of the KV cache that a group's layers put its tokens in.
    pub fn slots(&self, group: usize) -> impl Iterator<Item = usize> {
        (self.start..self.end()).map(move |position| self.tables[group].slot(position))
    }
}

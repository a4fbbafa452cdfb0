//! One sequence of tokens, and how much of it the KV cache holds.
//!
//! A pass can be planned while the one before it runs. A sequence whose next token that pass will
//! give is then one token longer than it knows.

use std::sync::Arc;

use berth_core::{
    cache::{BLOCK_TOKENS, BlockId, Table},
    media::PromptImage,
    plan::{CachedSource, Chunk},
};

use super::{
    blocks::Blocks,
    prefix::{Content, Prefix, Salt},
    states::States,
};

pub struct Sequence<T> {
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// How many of its tokens came from the prefix cache when it was last admitted.
    pub reused: usize,
    pub state: T,
    /// When it has this many tokens, all of them are computed again in one piece.
    pub recomputed_at: Option<usize>,
    /// It ends when it has this many tokens, so the last of them is never computed.
    pub max_length: usize,
    /// Its next pick cannot be planned while its last token is awaited.
    pub needs_last_token: bool,
    pub images: Arc<[PromptImage]>,
    /// The most beams that it may have.
    pub width: usize,
    /// Those after the first, which has `tokens` and `tables`. All are equally long.
    pub(super) beams: Vec<Beam>,
    /// What its next pass must copy first.
    pub(super) copies: Vec<[BlockId; 2]>,
    pub(super) source: Option<CachedSource>,
    /// Given at each admission, in rising order.
    pub(super) number: u64,
    prefill_length: usize,
    adapter: u64,
    pub(super) root: Prefix,
    /// The first position whose logits have yet to be delivered.
    pub(super) wanted_from: usize,
    pub(super) request: u64,
    /// When its prompt is due, by the clock of the waiting line.
    pub(super) due: u64,
    pub(super) computed: usize,
    /// Where the latest pass that has started ends, and its last pick in that pass.
    pub(super) started: usize,
    pub(super) last_pick: usize,
    pub(super) last_pass: u64,
    /// By group of layers, while it runs.
    pub(super) tables: Vec<Table>,
    pub(super) states: States,
    /// Ends with its last full block.
    pub(super) prefix: Prefix,
}

pub struct Beam {
    pub tokens: Vec<u32>,
    pub tables: Vec<Table>,
}

impl<T> Sequence<T> {
    /// Sequences share cached blocks only under the same adapter, frequencies and salt.
    pub fn new(prompt: Vec<u32>, adapter: u64, frequencies: usize, salt: Salt, state: T) -> Self {
        let root = Prefix::Empty { adapter, frequencies, salt };
        Self {
            prompt_length: prompt.len(),
            prefill_length: prompt.len(),
            recomputed_at: None,
            max_length: usize::MAX,
            needs_last_token: false,
            images: Arc::default(),
            width: 1,
            beams: Vec::new(),
            copies: Vec::new(),
            source: None,
            number: 0,
            wanted_from: prompt.len().saturating_sub(1),
            tokens: prompt,
            reused: 0,
            state,
            adapter,
            root,
            request: 0,
            due: 0,
            computed: 0,
            started: 0,
            last_pick: 0,
            last_pass: 0,
            tables: Vec::new(),
            states: States::default(),
            prefix: root,
        }
    }

    pub fn want_every_logit(&mut self) {
        self.wanted_from = 0;
    }

    /// Forgets its keys, if it has just grown to where they have other frequencies.
    pub(super) fn restart_if_due(&mut self, blocks: &mut Blocks) {
        let length = self.tokens.len();
        if self.recomputed_at.take_if(|at| *at <= length).is_some() {
            self.release(blocks);
            if let Prefix::Empty { frequencies, .. } = &mut self.root {
                *frequencies = length;
            }
            self.prefix = self.root;
            self.prefill_length = length;
            self.computed = 0;
            self.started = 0;
        }
    }

    /// With the token that it awaits, if any.
    pub(super) fn length(&self) -> usize {
        self.tokens.len().max(self.started + 1)
    }

    /// How many tokens the next passes have to compute before it gets another.
    pub(super) fn tokens_lacking(&self) -> usize {
        if self.must_wait() { 0 } else { self.length() - self.started }
    }

    fn is_awaiting(&self) -> bool {
        self.started >= self.tokens.len()
    }

    /// The length at which it ends, or is computed again.
    fn length_limit(&self) -> usize {
        self.recomputed_at.unwrap_or(usize::MAX).min(self.max_length)
    }

    /// Whether the token that it awaits will end it, have it computed again, or is needed.
    pub(super) fn must_wait(&self) -> bool {
        self.is_awaiting() && (self.length() >= self.length_limit() || self.needs_last_token)
    }

    /// Those tokens, and the rows of a source that has yet to be encoded.
    pub(super) fn work_lacking(&self) -> usize {
        self.tokens_lacking() + self.new_source().map_or(0, |cached| cached.source.length)
    }

    fn new_source(&self) -> Option<&CachedSource> {
        self.source.as_ref().filter(|cached| cached.is_new && self.started == self.computed)
    }

    pub fn tokens_of(&self, beam: usize) -> &[u32] {
        beam.checked_sub(1).map_or(&self.tokens, |other| &self.beams[other].tokens)
    }

    /// Each beam's.
    pub(super) fn all_tables(&mut self) -> impl Iterator<Item = &mut Vec<Table>> {
        [&mut self.tables].into_iter().chain(self.beams.iter_mut().map(|beam| &mut beam.tables))
    }

    /// Adds one for each beam, and returns their work. That is more than `most_tokens` where an image
    /// or a source cannot be divided.
    pub(super) fn add_chunks(&self, chunks: &mut Vec<Chunk>, most_tokens: usize) -> usize {
        let start = self.started;
        let end = self.length().min(start + (most_tokens / (1 + self.beams.len())).max(1));
        let cut = self
            .images
            .iter()
            .find(|image| (image.tokens.start + 1..image.tokens.end).contains(&end));
        let end = cut.map_or(end, |image| image.tokens.end);
        let awaited = self.is_awaiting().then_some(self.last_pick);
        let tables = [&self.tables].into_iter().chain(self.beams.iter().map(|beam| &beam.tables));
        let mut work = 0;
        for (beam, tables) in tables.enumerate() {
            let is_new = beam == 0 && self.new_source().is_some();
            let chunk = chunks.push_mut(Chunk {
                adapter: self.adapter,
                start,
                tokens: if awaited.is_some() {
                    vec![0]
                } else {
                    self.tokens_of(beam)[start..end].to_vec()
                },
                awaited,
                prefill_length: self.prefill_length,
                tables: tables.clone(),
                copies: if beam == 0 { self.copies.clone() } else { Vec::new() },
                source: self.source.clone().map(|cached| CachedSource { is_new, ..cached }),
                images: self.images.clone(),
                logits: end.saturating_sub(self.wanted_from.max(start)),
                sequence: self.number,
                beam,
                ..Chunk::default()
            });
            work += chunk.work();
        }
        work
    }

    /// Takes the blocks for so many tokens, or as many as a window holds. False if they ran out.
    pub(super) fn take_blocks(&mut self, length: usize, blocks: &mut Blocks) -> bool {
        if !self.beams.is_empty() && !self.part_beams(blocks) {
            return false;
        }
        for (group, table) in self.all_tables().flat_map(|tables| tables.iter_mut().enumerate()) {
            for _ in 0..blocks.layout.groups[group].blocks_lacking(table, length) {
                let Some(id) = blocks.pool.allocate() else { return false };
                table.blocks.push(id);
            }
        }
        true
    }

    /// How many guessed tokens may follow its last, each of which gives it one more.
    pub fn room_for_draft(&self) -> usize {
        self.length_limit().saturating_sub(self.tokens.len() + 1)
    }

    /// Records that the cache holds its tokens up to `end`.
    pub(super) fn advance(&mut self, end: usize, blocks: &mut Blocks) {
        self.copies.clear();
        self.publish_source(blocks);
        for block in self.computed / BLOCK_TOKENS..self.common_length().min(end) / BLOCK_TOKENS {
            let ids = self.tables.iter().map(|table| table.block(block * BLOCK_TOKENS));
            if let Some(longer) = blocks.publish(ids, self.prefix, self.content(block)) {
                self.prefix = longer;
                self.states.publish((block + 1) * BLOCK_TOKENS, longer, &mut blocks.states);
            }
        }
        self.states.retain(|tokens| tokens >= end, &mut blocks.states);
        self.computed = end;
        self.wanted_from = self.wanted_from.max(end);
        for (group, table) in self.all_tables().flat_map(|tables| tables.iter_mut().enumerate()) {
            let first = blocks.layout.groups[group].first_block(end);
            blocks.pool.release(table.blocks.drain(..first - table.first).as_slice());
            table.first = first;
        }
    }

    /// The first group goes last, since the others' blocks are found through its own.
    pub(super) fn release(&mut self, blocks: &mut Blocks) {
        self.states.retain(|_| false, &mut blocks.states);
        self.copies.clear();
        self.release_source(blocks);
        for table in self.all_tables().flat_map(|tables| tables.iter_mut().rev()) {
            blocks.pool.release(&std::mem::take(table).blocks);
        }
    }

    /// How many tokens all of its beams are sure to share. Only those are for the prefix cache.
    pub(super) fn common_length(&self) -> usize {
        if self.width > 1 { self.prompt_length } else { self.tokens.len() }
    }

    /// For a block that is full.
    pub(super) fn content(&self, block: usize) -> Content {
        let end = (block + 1) * BLOCK_TOKENS;
        let begun = &self.images[..self.images.partition_point(|image| image.tokens.start < end)];
        let images = begun.last().map(|image| image.digest).unwrap_or_default();
        Content { tokens: self.tokens.as_chunks().0[block], images }
    }
}

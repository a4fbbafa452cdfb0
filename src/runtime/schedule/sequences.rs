//! Continuous batching: which tokens of which sequences the next forward pass computes.
//!
//! Prefill and decode are one case: a sequence has tokens whose keys are not cached yet. Older
//! sequences go first, and when the cache is full the youngest gives way and is recomputed later.
//!
//! A pass can be planned while the one before it runs. A sequence whose next token that pass will
//! give is then one token longer than it knows.

use std::collections::VecDeque;

use berth_core::plan::{BLOCK_TOKENS, BlockId, Chunk};

use super::blocks::{Blocks, Prefix};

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
    /// Given at each admission, in rising order.
    number: u64,
    prefill_length: usize,
    adapter: u64,
    root: Prefix,
    /// The first position whose logits have yet to be delivered.
    wanted_from: usize,
    turn: u64,
    computed: usize,
    /// Where the latest pass that has started ends, and its last pick in that pass.
    started: usize,
    last_pick: usize,
    blocks: Vec<BlockId>,
    /// Ends with its last full block.
    prefix: Prefix,
}

impl<T> Sequence<T> {
    /// Sequences share cached blocks only under the same `adapter` and `frequencies`.
    pub fn new(prompt: Vec<u32>, adapter: u64, frequencies: usize, state: T) -> Self {
        let root = Prefix::Empty { adapter, frequencies };
        Self {
            prompt_length: prompt.len(),
            prefill_length: prompt.len(),
            recomputed_at: None,
            max_length: usize::MAX,
            number: 0,
            wanted_from: prompt.len().saturating_sub(1),
            tokens: prompt,
            reused: 0,
            state,
            adapter,
            root,
            turn: 0,
            computed: 0,
            started: 0,
            last_pick: 0,
            blocks: Vec::new(),
            prefix: root,
        }
    }

    pub fn want_every_logit(&mut self) {
        self.wanted_from = 0;
    }

    /// Forgets its keys, if it has just grown to where they have other frequencies.
    fn restart_if_due(&mut self, blocks: &mut Blocks) {
        let length = self.tokens.len();
        if self.recomputed_at.take_if(|at| *at <= length).is_some() {
            blocks.release(std::mem::take(&mut self.blocks));
            self.root = Prefix::Empty { adapter: self.adapter, frequencies: length };
            self.prefix = self.root;
            self.prefill_length = length;
            self.computed = 0;
            self.started = 0;
        }
    }

    /// With the token that it awaits, if any.
    fn length(&self) -> usize {
        self.tokens.len().max(self.started + 1)
    }

    fn is_awaiting(&self) -> bool {
        self.started >= self.tokens.len()
    }

    /// Whether the token that it awaits will end it, or have it computed again.
    fn must_wait(&self) -> bool {
        let limit = self.recomputed_at.unwrap_or(usize::MAX).min(self.max_length);
        self.is_awaiting() && self.length() >= limit
    }

    fn next_chunk(&self, most_tokens: usize) -> Chunk {
        let start = self.started;
        let end = self.length().min(start + most_tokens);
        let awaited = self.is_awaiting().then_some(self.last_pick);
        Chunk {
            adapter: self.adapter,
            start,
            tokens: if awaited.is_some() { vec![0] } else { self.tokens[start..end].to_vec() },
            awaited,
            prefill_length: self.prefill_length,
            blocks: self.blocks.clone(),
            logits: end.saturating_sub(self.wanted_from.max(start)),
            sequence: self.number,
        }
    }

    fn blocks_lacking(&self) -> usize {
        self.length().div_ceil(BLOCK_TOKENS) - self.blocks.len()
    }

    fn full_blocks(&self) -> &[[u32; BLOCK_TOKENS]] {
        self.tokens.as_chunks().0
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub tokens: usize,
    pub sequences: usize,
}

pub struct Scheduler<T> {
    pub blocks: Blocks,
    pub preemptions: u64,
    /// Oldest first.
    running: Vec<Sequence<T>>,
    /// By turn.
    waiting: VecDeque<Sequence<T>>,
    /// The latest that has started.
    turn: u64,
    admissions: u64,
}

impl<T> Scheduler<T> {
    pub fn new(blocks: Blocks) -> Self {
        Self {
            blocks,
            preemptions: 0,
            running: Vec::new(),
            waiting: VecDeque::new(),
            turn: 0,
            admissions: 0,
        }
    }

    /// One request's sequences, each of which must fit the whole cache at its longest. Requests
    /// take turns to start theirs, so that a long list holds up no later caller.
    pub fn add(&mut self, sequences: Vec<Sequence<T>>) {
        for (turn, sequence) in (self.turn + 1..).zip(sequences) {
            let place = self.waiting.partition_point(|other| other.turn <= turn);
            self.waiting.insert(place, Sequence { turn, ..sequence });
        }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn retain(&mut self, mut is_wanted: impl FnMut(&mut Sequence<T>) -> bool) {
        for dropped in self.running.extract_if(.., |sequence| !is_wanted(sequence)) {
            self.blocks.release(dropped.blocks);
        }
        self.waiting.retain_mut(is_wanted);
    }

    /// The next pass, which follows the last one that has started. At most one may be unfinished.
    pub fn plan(&mut self, budget: Budget) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        let mut tokens_left = budget.tokens;
        let preemptions = self.preemptions;
        for index in 0..budget.sequences {
            let may_admit = self.preemptions == preemptions;
            if tokens_left == 0 || (index >= self.running.len() && !(may_admit && self.admit())) {
                break;
            }
            if self.running[index].must_wait() {
                continue;
            }
            if !self.give_blocks(index) {
                break;
            }
            let chunk = self.running[index].next_chunk(tokens_left);
            tokens_left -= chunk.tokens.len();
            chunks.push(chunk);
        }
        chunks.sort_by_key(|chunk| (chunk.tokens.len() > 1, chunk.adapter));
        chunks
    }

    /// Starts the oldest waiting sequence on its cached prefix, if all of its tokens have room.
    fn admit(&mut self) -> bool {
        let Some(mut sequence) = self.waiting.pop_front() else { return false };
        let mut cached = Vec::new();
        let mut prefix = sequence.root;
        for &tokens in &sequence.full_blocks()[..sequence.wanted_from / BLOCK_TOKENS] {
            let Some((id, longer)) = self.blocks.find(prefix, tokens) else { break };
            cached.push(id);
            prefix = longer;
        }
        let already_in_use = cached.iter().filter(|&&id| !self.blocks.is_idle(id)).count();
        if sequence.blocks_lacking() - already_in_use > self.blocks.available() {
            self.waiting.push_front(sequence);
            return false;
        }
        cached.iter().for_each(|&id| self.blocks.share(id));
        sequence.computed = cached.len() * BLOCK_TOKENS;
        sequence.started = sequence.computed;
        sequence.reused = sequence.computed;
        self.admissions += 1;
        sequence.number = self.admissions;
        sequence.blocks = cached;
        sequence.prefix = prefix;
        self.turn = self.turn.max(sequence.turn);
        self.running.push(sequence);
        true
    }

    /// False if the sequence itself had to give way.
    fn give_blocks(&mut self, index: usize) -> bool {
        self.running[index].restart_if_due(&mut self.blocks);
        while self.running.get(index).is_some_and(|sequence| sequence.blocks_lacking() > 0) {
            if let Some(id) = self.blocks.allocate() {
                self.running[index].blocks.push(id);
            } else if let Some(mut youngest) = self.running.pop() {
                self.blocks.release(std::mem::take(&mut youngest.blocks));
                // What a pass that has started gives it is dropped, and computed again.
                youngest.started = 0;
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
        index < self.running.len()
    }

    /// `None` if it has been dropped, or has given way, since the chunk was planned.
    pub fn sequence_of(&mut self, chunk: &Chunk) -> Option<&mut Sequence<T>> {
        let index = self.index_of(chunk)?;
        Some(&mut self.running[index])
    }

    fn index_of(&self, chunk: &Chunk) -> Option<usize> {
        self.running.binary_search_by_key(&chunk.sequence, |sequence| sequence.number).ok()
    }

    /// Records that a pass has started.
    pub fn start(&mut self, chunks: &[Chunk]) {
        let mut picks = 0;
        for chunk in chunks {
            picks += chunk.logits;
            if let Some(sequence) = self.sequence_of(chunk) {
                sequence.started = chunk.end();
                sequence.last_pick = picks.saturating_sub(1);
            }
        }
    }

    /// Forgets the passes that have started and not finished, so that they are planned again.
    pub fn rewind(&mut self) {
        self.running.iter_mut().for_each(|sequence| sequence.started = sequence.computed);
    }

    /// Records that a chunk was computed. If it was its sequence's last, the caller must now push a
    /// token or drop the sequence.
    pub fn finish(&mut self, chunk: &Chunk) -> Option<&mut Sequence<T>> {
        let index = self.index_of(chunk)?;
        let sequence = &mut self.running[index];
        for block in chunk.start / BLOCK_TOKENS..chunk.end() / BLOCK_TOKENS {
            let tokens = sequence.full_blocks()[block];
            sequence.prefix = self.blocks.publish(sequence.blocks[block], sequence.prefix, tokens);
        }
        sequence.computed = chunk.end();
        sequence.wanted_from = sequence.wanted_from.max(chunk.end());
        Some(sequence)
    }
}

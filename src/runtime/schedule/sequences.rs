//! Continuous batching: which tokens of which sequences the next forward pass computes.
//!
//! Prefill and decode are one case: a sequence has tokens whose keys are not cached yet. Older
//! sequences go first, and when the cache is full the youngest gives way and is recomputed later.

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
    prefill_length: usize,
    adapter: u64,
    root: Prefix,
    /// The first position whose logits have yet to be delivered.
    wanted_from: usize,
    turn: u64,
    computed: usize,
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
            wanted_from: prompt.len().saturating_sub(1),
            tokens: prompt,
            reused: 0,
            state,
            adapter,
            root,
            turn: 0,
            computed: 0,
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
        }
    }

    fn blocks_lacking(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS) - self.blocks.len()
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
}

impl<T> Scheduler<T> {
    pub fn new(blocks: Blocks) -> Self {
        Self { blocks, preemptions: 0, running: Vec::new(), waiting: VecDeque::new(), turn: 0 }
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

    /// The next pass, with each adapter's chunks together. Nothing counts as computed until
    /// [`Self::advance`], so a pass that fails can be planned again.
    pub fn plan(&mut self, budget: Budget) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        let mut tokens_left = budget.tokens;
        let preemptions = self.preemptions;
        while chunks.len() < budget.sequences && tokens_left > 0 {
            let index = chunks.len();
            let is_there =
                index < self.running.len() || (self.preemptions == preemptions && self.admit());
            if !is_there || !self.give_blocks(index) {
                break;
            }
            let sequence = &self.running[index];
            let start = sequence.computed;
            let end = sequence.tokens.len().min(start + tokens_left);
            tokens_left -= end - start;
            chunks.push(Chunk {
                adapter: sequence.adapter,
                start,
                tokens: sequence.tokens[start..end].to_vec(),
                prefill_length: sequence.prefill_length,
                blocks: sequence.blocks.clone(),
                logits: end.saturating_sub(sequence.wanted_from.max(start)),
                sequence: index,
            });
        }
        chunks.sort_by_key(|chunk| chunk.adapter);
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
        sequence.reused = sequence.computed;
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
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
        index < self.running.len()
    }

    pub fn sequence_of(&mut self, chunk: &Chunk) -> &mut Sequence<T> {
        &mut self.running[chunk.sequence]
    }

    /// Records that a plan was computed, and gives each chunk's sequence. Where a chunk was its
    /// sequence's last, the caller must now push a token or drop the sequence.
    pub fn advance(&mut self, plan: &[Chunk]) -> Vec<&mut Sequence<T>> {
        let mut running: Vec<_> = self.running.iter_mut().map(Some).collect();
        let advance = |chunk: &Chunk| {
            let sequence = running[chunk.sequence].take()?;
            for index in chunk.start / BLOCK_TOKENS..chunk.end() / BLOCK_TOKENS {
                let tokens = sequence.full_blocks()[index];
                sequence.prefix =
                    self.blocks.publish(sequence.blocks[index], sequence.prefix, tokens);
            }
            sequence.computed = chunk.end();
            sequence.wanted_from = sequence.wanted_from.max(chunk.end());
            Some(sequence)
        };
        plan.iter().filter_map(advance).collect()
    }
}

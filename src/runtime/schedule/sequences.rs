//! Continuous batching: which tokens of which sequences the next forward pass computes.
//!
//! Prefill and decode are one case: a sequence has tokens whose keys are not cached yet. When the
//! slots or the cache are full, the youngest sequence of the request with the most gives way, and is
//! computed again later. A request's only sequence gives way to no newcomer.

use berth_core::{
    cache::{BLOCK_TOKENS, Table},
    plan::Chunk,
};

use super::{blocks::Blocks, line::Line, sequence::Sequence, states::States};

/// Prompts get at least this part of a pass, however many sequences decode.
const PROMPTS_PART: usize = 4;
/// A request with more sequences than this is bulk work.
const FEW_SEQUENCES: usize = 8;
/// Bulk work gets this part of a pass that another request shares, which waits for all of it.
const BULK_PART: usize = 8;

#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub tokens: usize,
    pub sequences: usize,
}

/// Single tokens go first, and within each kind an adapter's chunks are together.
pub fn sort_chunks(chunks: &mut [Chunk]) {
    chunks.sort_by_key(|chunk| (chunk.tokens.len() > 1, chunk.adapter));
}

pub struct Scheduler<T> {
    pub blocks: Blocks,
    pub preemptions: u64,
    /// Oldest first.
    running: Vec<Sequence<T>>,
    line: Line<T>,
    admissions: u64,
    passes: u64,
}

impl<T> Scheduler<T> {
    pub fn new(blocks: Blocks) -> Self {
        Self {
            blocks,
            preemptions: 0,
            running: Vec::new(),
            line: Line::new(),
            admissions: 0,
            passes: 0,
        }
    }

    /// More of one request's sequences, each of which must fit the whole cache at its longest.
    pub fn add(&mut self, request: u64, sequences: Vec<Sequence<T>>) {
        self.line.add(request, sequences);
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Of the running sequences, as their chunks have them.
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.running.iter().map(|sequence| sequence.number)
    }

    pub fn waiting(&self) -> usize {
        self.line.len()
    }

    pub fn requests(&self) -> usize {
        self.line.requests()
    }

    /// Asks about every running sequence, and some of those that wait.
    pub fn retain(&mut self, mut is_wanted: impl FnMut(&mut Sequence<T>) -> bool) {
        for mut dropped in self.running.extract_if(.., |sequence| !is_wanted(sequence)) {
            self.line.end(&dropped);
            dropped.release(&mut self.blocks);
        }
        self.line.sweep(is_wanted);
    }

    /// The next pass, which follows the last one that has started. At most one may be unfinished.
    pub fn plan(&mut self, budget: Budget) -> Vec<Chunk> {
        self.give_blocks();
        while self.admit(budget).is_some() {}

        let ready = self.running.iter().filter(|sequence| sequence.tokens_lacking() > 0);
        let is_bulk =
            |sequence: &&Sequence<T>| self.line.count_of(sequence.request) > FEW_SEQUENCES;
        let (mut bulk, mut others): (Vec<_>, Vec<_>) = ready.partition(is_bulk);
        if others.is_empty() {
            std::mem::swap(&mut bulk, &mut others);
        }
        let mut chunks = Vec::new();
        let mut for_bulk = budget.tokens / BULK_PART;
        bulk.sort_by_key(|sequence| sequence.last_pass);
        for sequence in bulk {
            if for_bulk > 0 {
                for_bulk = for_bulk.saturating_sub(sequence.add_chunks(&mut chunks, for_bulk));
            }
        }
        let tokens = budget.tokens - (budget.tokens / BULK_PART - for_bulk);

        let (mut decodes, mut prompts): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|sequence| sequence.work_lacking() == 1);
        let wanted: usize = prompts.iter().map(|prompt| prompt.work_lacking()).sum();
        let for_decodes = tokens - wanted.min(tokens.div_ceil(PROMPTS_PART));
        if decodes.len() > for_decodes {
            decodes.sort_by_key(|sequence| self.line.running_in(sequence.request));
            decodes.truncate(for_decodes);
        }
        prompts.sort_by_key(|prompt| prompt.due);

        let decoded: usize =
            decodes.iter().map(|sequence| sequence.add_chunks(&mut chunks, 1)).sum();
        // Beams may have taken more than their part.
        let for_prompts = tokens.saturating_sub(decoded).max(tokens - for_decodes);
        let mut prompted = 0;
        for sequence in &prompts {
            if prompted < for_prompts {
                prompted += sequence.add_chunks(&mut chunks, for_prompts - prompted);
            }
        }
        self.line.advance(prompted, prompts.len());
        sort_chunks(&mut chunks);
        if self.blocks.has_states() {
            self.give_states(&mut chunks);
        }
        chunks
    }

    /// A chunk that gets no slot waits for the pass that has started to give some back.
    fn give_states(&mut self, chunks: &mut Vec<Chunk>) {
        for Sequence { states, started, .. } in &mut self.running {
            // Later ones are from a pass that failed, or from guesses that were wrong.
            states.retain(|tokens| tokens <= *started, &mut self.blocks.states);
        }
        chunks.retain_mut(|chunk| {
            self.index_of(chunk).is_some_and(|index| {
                self.running[index].states.save(chunk, chunk.end(), &mut self.blocks.states)
            })
        });
        for chunk in chunks {
            if let Some(index) = self.index_of(chunk) {
                self.running[index].states.save_forks(chunk, &mut self.blocks.states);
            }
        }
    }

    fn give_blocks(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.must_wait() {
                index += 1;
                continue;
            }
            sequence.restart_if_due(&mut self.blocks);
            if sequence.take_blocks(sequence.length(), &mut self.blocks) {
                index += 1;
            } else if self.preempt(1).is_some_and(|preempted| preempted < index) {
                index -= 1;
            }
        }
    }

    /// Stops the youngest sequence of the request that runs the most, if that is at `least` this
    /// many. Returns the index that it had.
    fn preempt(&mut self, least: usize) -> Option<usize> {
        let counts = self.running.iter().map(|sequence| self.line.running_in(sequence.request));
        let (_, index) = counts.zip(0..).max().filter(|&(count, _)| count >= least)?;
        let mut sequence = self.running.remove(index);
        sequence.release(&mut self.blocks);
        // What a pass that has started gives it is dropped, and computed again.
        sequence.started = 0;
        self.line.put_back(sequence);
        self.preemptions += 1;
        Some(index)
    }

    /// How many of the next pass's tokens go to running sequences, before a prompt that is `due`.
    fn tokens_before(&self, due: u64, budget: Budget) -> usize {
        let mut decodes = 0;
        let mut prompts = 0;
        for sequence in &self.running {
            match sequence.work_lacking() {
                1 => decodes += 1,
                lacking if sequence.due <= due => prompts += lacking,
                _ => {}
            }
        }
        prompts + decodes.min(budget.tokens - budget.tokens.div_ceil(PROMPTS_PART))
    }

    /// Starts the next waiting sequence on its cached prefix, or makes some room for it.
    fn admit(&mut self, budget: Budget) -> Option<()> {
        let next = self.line.head()?;
        next.restart_if_due(&mut self.blocks);
        let Sequence { request, due, .. } = *next;
        if self.tokens_before(due, budget) >= budget.tokens {
            return None;
        }
        let next = self.line.head()?;
        let beams: usize = self.running.iter().map(|sequence| sequence.width).sum();
        let has_slot = beams == 0 || beams + next.width <= budget.sequences.min(budget.tokens);
        let reusable =
            if has_slot { next.wanted_from.min(next.common_length()) / BLOCK_TOKENS } else { 0 };
        let cached = self
            .blocks
            .find(next.root, &Vec::from_iter((0..reusable).map(|block| next.content(block))));
        let length = next.length();
        let mut needed = next.source_needs(&self.blocks);
        for (&group, table) in self.blocks.layout.groups.iter().zip(&cached.tables) {
            needed += table.blocks.iter().filter(|&&id| self.blocks.pool.is_idle(id)).count();
            needed += (1 + next.beams.len()) * group.blocks_lacking(table, length);
        }
        if !has_slot || needed > self.blocks.pool.available() {
            return self.preempt(self.line.running_in(request) + 2).map(drop);
        }

        let mut sequence = self.line.start(request)?;
        for tables in sequence.all_tables() {
            tables.clone_from(&cached.tables);
            tables
                .iter()
                .flat_map(|table| &table.blocks)
                .for_each(|&id| self.blocks.pool.share(id));
        }
        sequence.take_source(&mut self.blocks);
        if let Some(slot) = cached.state {
            self.blocks.states.share(slot);
        }
        let state = cached.state.map(|slot| (cached.tokens, slot));
        sequence.states = States::new(state, cached.shared, sequence.prompt_length);
        sequence.computed = cached.tokens;
        sequence.started = sequence.computed;
        sequence.reused = sequence.computed;
        self.admissions += 1;
        sequence.number = self.admissions;
        sequence.prefix = cached.prefix;
        sequence.take_blocks(length, &mut self.blocks);
        self.running.push(sequence);
        Some(())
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
        self.passes += 1;
        let pass = self.passes;
        let mut picks = 0;
        for chunk in chunks {
            picks += chunk.logits;
            if let Some(sequence) = self.sequence_of(chunk) {
                sequence.started = chunk.end();
                sequence.last_pass = pass;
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
        sequence.advance(chunk.end() - chunk.drafted, &mut self.blocks);
        if chunk.drafted > 0 {
            sequence.started = sequence.computed;
        }
        Some(sequence)
    }

    /// In place of one more token, after a chunk has finished. Each pair is the index of a beam, and a
    /// token that follows it in a new one.
    pub fn branch(&mut self, chunk: &Chunk, next: &[(usize, u32)]) {
        if let Some(index) = self.index_of(chunk) {
            self.running[index].branch(next, &mut self.blocks);
        }
    }

    /// Adds guessed tokens to the chunk that ends a sequence, as far as blocks can be spared for them.
    pub fn add_draft(&mut self, chunk: &mut Chunk, mut draft: Vec<u32>) {
        let Some(index) = self.index_of(chunk) else { return };
        let end = |chunk: &Chunk| chunk.tables.iter().map(Table::end).min().unwrap_or(0);
        let growth = self.blocks.layout.groups.len() * self.running.len();
        let can_spare = self.line.len() == 0 && self.blocks.pool.available() > growth;
        if can_spare && chunk.end() + draft.len() > end(chunk) {
            let sequence = &mut self.running[index];
            sequence.take_blocks(chunk.end() + draft.len(), &mut self.blocks);
            chunk.tables.clone_from(&sequence.tables);
        }
        draft.truncate(end(chunk) - chunk.end());
        if self.blocks.has_states() {
            // Any of them may be the last that is right.
            let states = &mut self.running[index].states;
            let ends = (chunk.end() + 1..).take(draft.len());
            let saved = ends.take_while(|&end| states.save(chunk, end, &mut self.blocks.states));
            draft.truncate(saved.count());
        }
        chunk.drafted = draft.len();
        chunk.logits += draft.len();
        chunk.tokens.extend(draft);
    }

    /// If the token that a finished chunk's sequence has just been given is the next of its draft,
    /// records that it was computed. The caller must then push another, or drop the sequence.
    pub fn confirm(&mut self, chunk: &Chunk) -> Option<&mut Sequence<T>> {
        let index = self.index_of(chunk)?;
        let sequence = &mut self.running[index];
        let position = sequence.computed;
        if sequence.tokens.get(position)? != chunk.tokens.get(position - chunk.start)? {
            return None;
        }
        sequence.advance(position + 1, &mut self.blocks);
        sequence.started = sequence.computed;
        Some(sequence)
    }
}

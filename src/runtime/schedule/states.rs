//! The recurrent states that one sequence holds. Each is the state after some number of its tokens,
//! and never changes, so the prefix cache can share it and a pass can start from it again.

use berth_core::{cache::BLOCK_TOKENS, plan::Chunk};

use super::{pool::Pool, prefix::Prefix};

pub type StatePool = Pool<Prefix, ()>;

#[derive(Default)]
pub struct States {
    /// Each with its number of tokens.
    held: Vec<(usize, usize)>,
    /// Where other sequences are likely to go on: after what it shares with an earlier one, and
    /// after its prompt's last whole block.
    forks: [usize; 2],
    /// Its latest state elsewhere that the prefix cache has. A state is large, so the next
    /// replaces it.
    latest: Option<Prefix>,
}

impl States {
    /// `shared` is how many of its tokens the KV cache has, with or without a state.
    pub fn new(cached: Option<(usize, usize)>, shared: usize, prompt_length: usize) -> Self {
        let last_block = prompt_length.saturating_sub(1) / BLOCK_TOKENS * BLOCK_TOKENS;
        Self { held: Vec::from_iter(cached), forks: [shared, last_block], latest: None }
    }

    fn at(&self, tokens: usize) -> Option<usize> {
        self.held.iter().find(|held| held.0 == tokens).map(|held| held.1)
    }

    /// Has a chunk save its state after so many tokens. False if there is no slot for it.
    pub fn save(&mut self, chunk: &mut Chunk, tokens: usize, pool: &mut StatePool) -> bool {
        let Some(slot) = pool.allocate() else { return false };
        chunk.states.from = self.at(chunk.start);
        chunk.states.saves.push((tokens, slot));
        self.held.push((tokens, slot));
        true
    }

    pub fn save_forks(&mut self, chunk: &mut Chunk, pool: &mut StatePool) {
        for fork in self.forks {
            let is_within = (chunk.start + 1..chunk.end()).contains(&fork);
            if is_within && pool.room.idle_limit > 0 && self.at(fork).is_none() {
                self.save(chunk, fork, pool);
            }
        }
    }

    /// Offers the state after a whole block to other sequences, if it has one there.
    pub fn publish(&mut self, tokens: usize, prefix: Prefix, pool: &mut StatePool) {
        let is_new = pool.room.idle_limit > 0 && pool.get(&prefix).is_none();
        let Some(slot) = self.at(tokens).filter(|_| is_new) else { return };
        pool.publish(slot, prefix, ());
        if !self.forks.contains(&tokens)
            && let Some(earlier) = self.latest.replace(prefix)
        {
            pool.forget(&earlier);
        }
    }

    /// Gives back those whose number of tokens is no longer wanted.
    pub fn retain(&mut self, is_wanted: impl Fn(usize) -> bool, pool: &mut StatePool) {
        for (_, slot) in self.held.extract_if(.., |held| !is_wanted(held.0)) {
            pool.release(&[slot]);
        }
    }
}

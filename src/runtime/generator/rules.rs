//! Which tokens may come next, as transformers' logits processors decide it.

use std::sync::Arc;

use berth_checkpoint::decoder::Rules;
use berth_core::{generation::Timestamps, sampling::range_mask};

use super::timestamps;

/// A checkpoint's rules, as they apply to one request.
pub struct TokenRules {
    pub rules: Arc<Rules>,
    pub min_tokens: usize,
    /// Those within the vocabulary.
    pub end_tokens: Vec<u32>,
    pub vocabulary: usize,
    /// Unless it is empty, it is the only rule. It is sorted.
    pub allowed: Vec<u32>,
    pub timestamps: Option<Timestamps>,
}

/// Where in a sequence a token is chosen.
pub struct Position<'a> {
    /// All before it, unless the last is awaited, which only rules with no need of it allow.
    pub tokens: &'a [u32],
    pub index: usize,
    pub prompt_length: usize,
    pub max_length: usize,
}

/// The last token of `run`, if `tokens` end with its others.
fn completed(run: &[u32], tokens: &[u32]) -> Option<u32> {
    let (last, start) = run.split_last()?;
    (run.len() <= tokens.len().max(1) && tokens.ends_with(start)).then_some(*last)
}

impl TokenRules {
    pub fn need_last_token(&self) -> bool {
        let Rules { biases, bad_words, ngram_size, .. } = &*self.rules;
        let mut runs = biases.iter().map(|(run, _)| run).chain(bad_words);
        *ngram_size > 0 || self.timestamps.is_some() || runs.any(|run| run.len() > 1)
    }

    pub fn biases(&self, tokens: &[u32]) -> impl Iterator<Item = (u32, f32)> {
        let biases = self.rules.biases.iter();
        biases.filter_map(move |(run, bias)| Some((completed(run, tokens)?, *bias)))
    }

    pub fn forced(&self, &Position { index, max_length, .. }: &Position<'_>) -> Option<u32> {
        let last = self.rules.forced_last.iter().min().filter(|_| index + 1 == max_length);
        last.or(self.rules.forced_second.first().filter(|_| index == 1)).copied()
    }

    fn all_but(&self, sorted: &[u32]) -> Arc<[u32]> {
        let starts = [0].into_iter().chain(sorted.iter().map(|id| id + 1));
        let ends = sorted.iter().copied().chain([self.vocabulary as u32]);
        range_mask(starts.zip(ends).map(|(start, end)| start..end))
    }

    pub fn banned(&self, position: &Position<'_>) -> Arc<[u32]> {
        let &Position { tokens, index, prompt_length, .. } = position;
        let rules = &*self.rules;
        if !self.allowed.is_empty() {
            return self.all_but(&self.allowed);
        }
        if let Some(forced) = self.forced(position) {
            return self.all_but(&[forced]);
        }
        let mut banned = rules.suppressed.clone();
        if index - prompt_length < self.min_tokens || index < rules.min_total {
            banned.extend(&self.end_tokens);
        }
        if index
            == prompt_length + usize::from(prompt_length == 1 && !rules.forced_second.is_empty())
        {
            banned.extend(&rules.suppressed_first);
        }
        let is_end = |run: &&Vec<u32>| matches!(run[..], [id] if self.end_tokens.contains(&id));
        let bad_words = rules.bad_words.iter().filter(|run| !is_end(run));
        banned.extend(bad_words.filter_map(|run| completed(run, tokens)));
        if rules.ngram_size > 0 {
            banned
                .extend(tokens.windows(rules.ngram_size).filter_map(|run| completed(run, tokens)));
        }
        let mut ranges = Vec::from_iter(banned.into_iter().map(|id| id..id + 1));
        if let Some(settings) = self.timestamps {
            ranges.extend(timestamps::banned(
                settings,
                &tokens[prompt_length..],
                self.vocabulary as u32,
            ));
        }
        if ranges.is_empty() { Arc::default() } else { range_mask(ranges) }
    }
}

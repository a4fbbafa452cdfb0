//! Which tokens may come next, as transformers' logits processors decide it.

use std::sync::Arc;

use berth_checkpoint::decoder::Rules;
use berth_core::sampling::token_mask;

/// A checkpoint's rules, as they apply to one request.
pub struct TokenRules {
    pub rules: Arc<Rules>,
    pub min_tokens: usize,
    /// Those within the vocabulary.
    pub end_tokens: Vec<u32>,
    pub vocabulary: usize,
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
        *ngram_size > 0 || runs.any(|run| run.len() > 1)
    }

    pub fn biases(&self, tokens: &[u32]) -> impl Iterator<Item = (u32, f32)> {
        let biases = self.rules.biases.iter();
        biases.filter_map(move |(run, bias)| Some((completed(run, tokens)?, *bias)))
    }

    pub fn banned(&self, position: &Position<'_>) -> Arc<[u32]> {
        let &Position { tokens, index, prompt_length, max_length } = position;
        let rules = &*self.rules;
        let forced_last = rules.forced_last.iter().min().filter(|_| index + 1 == max_length);
        if let Some(&forced) = forced_last.or(rules.forced_second.first().filter(|_| index == 1)) {
            return token_mask((0..self.vocabulary as u32).filter(|&id| id != forced));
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
        if banned.is_empty() { Arc::default() } else { token_mask(banned) }
    }
}

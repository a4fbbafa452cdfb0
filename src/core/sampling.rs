//! What is asked of one row of logits, and what comes back. The logits stay on their device.

use std::{
    ops::{Deref, Range},
    sync::{Arc, LazyLock},
};

#[derive(Clone)]
pub struct Pick {
    pub choice: Choice,
    /// Score the token, and this many of the likeliest.
    pub logprobs: Option<usize>,
}

#[derive(Clone)]
pub enum Choice {
    /// The prompt's own next token.
    Given(u32),
    Sampled(Sampling),
}

/// Beam search wants several tokens, and adjusts log-probabilities in place of logits.
#[derive(Debug, Clone, Copy)]
pub struct Ranking {
    pub count: usize,
    /// The scores are made log-probabilities again, once they have been adjusted.
    pub renormalises: bool,
}

/// One of the tokens that a ranking gives.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub id: u32,
    /// Under the model's own distribution.
    pub logprob: f32,
    pub score: f32,
    /// What it was ranked by. Where tokens are sampled, that is its score with some noise.
    pub priority: f32,
}

/// In transformers' order: bias, penalties, temperature, top-k, top-p, min-p.
#[derive(Debug, Clone)]
pub struct Sampling {
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    pub banned: Banned,
    pub penalties: Penalties,
    /// A pick of the step before, which has not finished, and whose token counts as generated.
    pub awaited: Option<usize>,
    /// `None` takes the likeliest token.
    pub temperature: Option<f32>,
    /// Zero is no limit.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// From the sequence's own random stream, at least 0 and below 1.
    pub draw: f64,
    /// If the tokens from this one on are likelier together than any other, only they are chosen from.
    pub timestamps_from: Option<u32>,
    pub ranking: Option<Ranking>,
}

/// A bit for each token that may not be chosen. Tokens past its end may be.
#[derive(Debug, Clone)]
pub enum Banned {
    Known(Arc<[u32]>),
    /// Worked out by whichever thread first reads it.
    Later(Arc<LazyLock<Arc<[u32]>, MaskMaker>>),
}

type MaskMaker = Box<dyn FnOnce() -> Arc<[u32]> + Send>;

impl Banned {
    pub fn later(make: impl FnOnce() -> Arc<[u32]> + Send + 'static) -> Self {
        Self::Later(Arc::new(LazyLock::new(Box::new(make))))
    }
}

impl From<Arc<[u32]>> for Banned {
    fn from(words: Arc<[u32]>) -> Self {
        Self::Known(words)
    }
}

impl Deref for Banned {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        match self {
            Self::Known(words) => words,
            Self::Later(words) => words,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Adjustment {
    pub id: u32,
    pub bias: f32,
    /// How often it has been generated: zero if only the prompt has it, and `None` if neither has.
    pub count: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Penalties {
    pub repetition: f32,
    pub presence: f32,
    pub frequency: f32,
}

#[derive(Debug, Default)]
pub struct Picked {
    /// `None` when the logits are not numbers.
    pub id: Option<u32>,
    /// These two are under the model's own distribution, and are there only if they were asked for.
    pub logprob: Option<f32>,
    pub likeliest: Vec<(u32, f32)>,
    /// For a ranking.
    pub candidates: Vec<Candidate>,
}

impl Pick {
    /// No device samples in these ways.
    pub fn needs_host(&self) -> bool {
        let Choice::Sampled(sampling) = &self.choice else { return false };
        sampling.ranking.is_some() || sampling.timestamps_from.is_some()
    }
}

impl Sampling {
    /// Whether the likeliest logit is the answer.
    pub fn is_plain(&self) -> bool {
        self.temperature.is_none()
            && self.adjustments.is_empty()
            && self.banned.is_empty()
            && self.awaited.is_none()
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            adjustments: Vec::new(),
            banned: Banned::Known(Arc::default()),
            penalties: Penalties::NONE,
            awaited: None,
            temperature: None,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            draw: 0.0,
            timestamps_from: None,
            ranking: None,
        }
    }
}

impl Penalties {
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, frequency: 0.0 };

    pub fn apply(self, score: f32, count: u32) -> f32 {
        let score = if score < 0.0 { score * self.repetition } else { score / self.repetition };
        score - self.cost(count)
    }

    /// What is taken from the score of a token that has been generated this often.
    pub fn cost(self, count: u32) -> f32 {
        self.frequency * count as f32 + self.presence * count.min(1) as f32
    }
}

/// A bit for each of these tokens.
pub fn token_mask(ids: impl IntoIterator<Item = u32>) -> Arc<[u32]> {
    range_mask(ids.into_iter().map(|id| id..id + 1))
}

/// A bit for each token in any of these.
pub fn range_mask(ranges: impl IntoIterator<Item = Range<u32>>) -> Arc<[u32]> {
    let mut words = Vec::new();
    for Range { mut start, end } in ranges {
        while start < end {
            let word = start as usize / 32;
            let count = (32 - start % 32).min(end - start);
            words.resize(words.len().max(word + 1), 0);
            words[word] |= u32::MAX >> (32 - count) << (start % 32);
            start += count;
        }
    }
    words.into()
}

/// The highest scores with their ids, highest first. The earlier of two equals wins.
pub fn likeliest(scores: &[f32], count: usize) -> Vec<(u32, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut best = Vec::new();
    let mut floor = None;
    for (id, &score) in (0..).zip(scores) {
        if floor.is_some_and(|floor| score <= floor) {
            continue;
        }
        best.push((id, score));
        if best.len() / 2 > count {
            floor = Some(best.select_nth_unstable_by(count - 1, order).1.1);
            best.truncate(count);
        }
    }
    best.sort_unstable_by(order);
    best.truncate(count);
    best
}

//! Chooses one sequence's next token, from its own random stream.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use berth_core::generation::{Options, SamplingParams};

use crate::scores::likeliest;

/// Below this, dividing by the temperature only loses precision.
const LEAST_TEMPERATURE: f32 = 1e-5;

/// A million tokens whose weights are this far below the best, as logarithms, have one chance in
/// a million together.
const NEGLIGIBLE: f32 = 28.0;

pub struct Sampler {
    options: Arc<Options>,
    /// `None` takes the likeliest token.
    temperature: Option<f32>,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    /// How often each token has been generated, or zero if only the prompt has it. It is kept
    /// only under a penalty.
    counts: Option<HashMap<u32, u32>>,
    random: fastrand::Rng,
}

impl Sampler {
    pub fn new(
        options: Arc<Options>,
        chosen: &SamplingParams,
        prompt: &[u32],
        random: fastrand::Rng,
    ) -> Self {
        let temperature = chosen.temperature.unwrap_or(1.0);
        let repetition_penalty = chosen.repetition_penalty.unwrap_or(1.0);
        let is_penalised = repetition_penalty != 1.0
            || options.presence_penalty != 0.0
            || options.frequency_penalty != 0.0;
        Self {
            options,
            temperature: (chosen.sample == Some(true) && temperature >= LEAST_TEMPERATURE)
                .then_some(temperature),
            top_k: chosen.top_k.unwrap_or(0),
            top_p: chosen.top_p.unwrap_or(1.0),
            min_p: chosen.min_p.unwrap_or(0.0),
            repetition_penalty,
            counts: is_penalised.then(|| prompt.iter().map(|&id| (id, 0)).collect()),
            random,
        }
    }

    pub fn is_random(&self) -> bool {
        self.temperature.is_some()
    }

    /// `None` when the logits are not numbers.
    pub fn choose(&mut self, logits: &[f32], banned: &[u32]) -> Option<u32> {
        let scores = self.adjust(logits, banned);
        let best = highest(&scores);
        if !best.is_finite() {
            return None;
        }
        let id = match self.temperature {
            Some(temperature) => self.draw(&scores, best, temperature)?,
            None => scores.iter().position(|&score| score == best)? as u32,
        };
        self.counts.iter_mut().for_each(|counts| *counts.entry(id).or_default() += 1);
        Some(id)
    }

    fn adjust<'a>(&self, logits: &'a [f32], banned: &[u32]) -> Cow<'a, [f32]> {
        let mut scores = Cow::Borrowed(logits);
        let mut change = |id: u32, change: &dyn Fn(f32) -> f32| {
            if let Some(score) = scores.to_mut().get_mut(id as usize) {
                *score = change(*score);
            }
        };
        for &(id, bias) in &self.options.logit_bias {
            change(id, &|score| score + bias);
        }
        let options = &self.options;
        let penalty = self.repetition_penalty;
        for (&id, &count) in self.counts.iter().flatten() {
            let cost = options.frequency_penalty * count as f32
                + options.presence_penalty * count.min(1) as f32;
            change(id, &|score| if score < 0.0 { score * penalty } else { score / penalty } - cost);
        }
        banned.iter().for_each(|&id| change(id, &|_| f32::NEG_INFINITY));
        scores
    }

    /// In transformers' order: temperature, top-k, top-p, min-p.
    fn draw(&mut self, scores: &[f32], best: f32, temperature: f32) -> Option<u32> {
        let mut kept = match self.top_k {
            0 => {
                let floor = best - NEGLIGIBLE * temperature;
                (0..).zip(scores.iter().copied()).filter(|&(_, score)| score >= floor).collect()
            }
            count => likeliest(scores, count),
        };
        kept.iter_mut().for_each(|(_, score)| *score = ((*score - best) / temperature).exp());
        let total =
            |kept: &[(u32, f32)]| kept.iter().map(|&(_, weight)| f64::from(weight)).sum::<f64>();
        if self.top_p < 1.0 {
            let all = total(&kept);
            let share = f64::from(self.top_p);
            // All the tokens below this weight together lie outside the nucleus.
            let floor = (all * (1.0 - share) / kept.len() as f64).min(1.0) as f32;
            kept.retain(|&(_, weight)| weight >= floor);
            let least =
                least_in_nucleus(kept.iter().map(|&(_, weight)| weight).collect(), all * share);
            kept.retain(|&(_, weight)| weight >= least);
        }
        kept.retain(|&(_, weight)| weight > 0.0 && weight >= self.min_p);
        // By id, so that rounding that swaps two ranks does not change the draw.
        kept.sort_unstable_by_key(|&(id, _)| id);
        let mut left = self.random.f64() * total(&kept);
        let drawn = kept.iter().find(|&&(_, weight)| {
            left -= f64::from(weight);
            left < 0.0
        });
        drawn.or(kept.last()).map(|&(id, _)| id)
    }
}

/// The weight at which the largest ones together reach `wanted`, found by halving, without a sort.
fn least_in_nucleus(mut weights: Vec<f32>, mut wanted: f64) -> f32 {
    let mut rest = &mut weights[..];
    while rest.len() > 1 {
        let half = rest.len() / 2;
        rest.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (larger, smaller) = rest.split_at_mut(half);
        let sum: f64 = larger.iter().copied().map(f64::from).sum();
        if sum >= wanted {
            rest = larger;
        } else {
            rest = smaller;
            wanted -= sum;
        }
    }
    rest.first().copied().unwrap_or(0.0)
}

/// It passes over NaNs.
fn highest(scores: &[f32]) -> f32 {
    let (chunks, rest) = scores.as_chunks::<16>();
    // Separate maxima, which the compiler can keep in vector registers.
    let mut best = [f32::NEG_INFINITY; 16];
    for chunk in chunks {
        for (best, &score) in best.iter_mut().zip(chunk) {
            *best = if score > *best { score } else { *best };
        }
    }
    best.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// What to take from a logit to get its log-probability.
pub fn log_normaliser(logits: &[f32]) -> f32 {
    let best = highest(logits);
    best + logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draws(params: SamplingParams, seed: u64) -> Vec<u32> {
        let params = SamplingParams { sample: Some(true), ..params };
        let mut sampler =
            Sampler::new(Arc::default(), &params, &[], fastrand::Rng::with_seed(seed));
        let logits = [0.1, 0.4, 0.2, 0.3].map(f32::ln);
        (0..20_000).map(|_| sampler.choose(&logits, &[]).unwrap()).collect()
    }

    #[test]
    fn tokens_are_drawn_in_proportion_to_their_weights() {
        // Temperature, top-k, top-p, min-p, and the weights that are left of 1, 4, 2 and 3.
        let cases = [
            (1.0, 0, 1.0, 0.0, [1, 4, 2, 3]),
            (0.0, 0, 1.0, 0.0, [0, 1, 0, 0]),
            (0.5, 0, 1.0, 0.0, [1, 16, 4, 9]),
            (1.0, 2, 1.0, 0.0, [0, 4, 0, 3]),
            (1.0, 0, 0.75, 0.0, [0, 4, 2, 3]),
            (1.0, 0, 0.01, 0.0, [0, 4, 0, 0]),
            (1.0, 0, 1.0, 0.6, [0, 4, 0, 3]),
            // Each filter sees what the one before has left: 25/30 and 7/9 both pass 0.75.
            (0.5, 0, 0.75, 0.0, [0, 16, 0, 9]),
            (1.0, 3, 0.75, 0.0, [0, 4, 0, 3]),
            (0.5, 0, 1.0, 0.6, [0, 16, 0, 0]),
        ];
        for case @ (temperature, top_k, top_p, min_p, weights) in cases {
            let params = SamplingParams {
                temperature: Some(temperature),
                top_k: Some(top_k),
                top_p: Some(top_p),
                min_p: Some(min_p),
                ..SamplingParams::default()
            };
            let drawn = draws(params, 0);
            for (id, weight) in (0..).zip(weights) {
                let share =
                    drawn.iter().filter(|&&token| token == id).count() as f64 / drawn.len() as f64;
                let expected = f64::from(weight) / f64::from(weights.iter().sum::<i32>());
                let slack = if weight == 0 { 0.0 } else { 0.02 };
                assert!((share - expected).abs() <= slack, "{case:?}: {id} has {share}");
            }
        }
    }

    #[test]
    fn a_seed_fixes_the_draws() {
        let seeded = |seed| draws(SamplingParams::default(), seed);
        assert!(seeded(1) == seeded(1) && seeded(1) != seeded(2));
    }

    #[test]
    fn greedy_takes_the_first_of_the_best_that_is_allowed() {
        let mut sampler =
            Sampler::new(Arc::default(), &SamplingParams::default(), &[], fastrand::Rng::new());
        assert_eq!(sampler.choose(&[1.0, 3.0, 3.0], &[]), Some(1));
        assert_eq!(sampler.choose(&[1.0, 3.0, 3.0], &[1]), Some(2));
        assert_eq!(sampler.choose(&[f32::NAN; 3], &[]), None);
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let options =
            Options { presence_penalty: 0.5, frequency_penalty: 0.25, ..Options::default() };
        let params = SamplingParams { repetition_penalty: Some(2.0), ..SamplingParams::default() };
        let mut sampler = Sampler::new(Arc::new(options), &params, &[0, 1], fastrand::Rng::new());
        let logits = [4.0, -1.0, 8.0, 1.0];
        assert_eq!([(); 2].map(|()| sampler.choose(&logits, &[])), [Some(2); 2]);
        // Token 2 has 8 / 2 - 0.5 - 2 * 0.25.
        assert_eq!(*sampler.adjust(&logits, &[]), [2.0, -2.0, 3.0, 1.0]);
    }
}

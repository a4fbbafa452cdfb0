//! Sampling on a CPU. The other ways are held to this one.

use std::borrow::Cow;

use berth_core::sampling::{
    Adjustment, Candidate, Choice, Pick, Picked, Ranking, Sampling, likeliest,
};

/// A million tokens whose weights are this far below the best, as logarithms, have one chance in
/// a million together.
const NEGLIGIBLE: f32 = 28.0;

/// Nothing may be awaited.
pub fn pick(logits: &[f32], pick: &Pick) -> Picked {
    let mut candidates = Vec::new();
    let id = match &pick.choice {
        Choice::Given(id) => Some(*id),
        Choice::Sampled(sampling @ Sampling { ranking: Some(ranking), .. }) => {
            candidates = rank(logits, sampling, *ranking);
            candidates.first().map(|best| best.id)
        }
        Choice::Sampled(sampling) => choose(logits, sampling),
    };
    let (Some(chosen), Some(count)) = (id, pick.logprobs) else {
        return Picked { id, candidates, ..Picked::default() };
    };
    let normaliser = log_normaliser(logits);
    let logit = logits.get(chosen as usize).unwrap_or(&f32::NEG_INFINITY);
    let mut likeliest = likeliest(logits, count);
    likeliest.iter_mut().for_each(|(_, logit)| *logit -= normaliser);
    Picked { id, logprob: Some(logit - normaliser), likeliest, candidates }
}

/// Where tokens are sampled, Gumbel's noise makes the best few a draw without replacement.
fn rank(
    logits: &[f32],
    sampling: &Sampling,
    Ranking { count, renormalises }: Ranking,
) -> Vec<Candidate> {
    let normaliser = log_normaliser(logits);
    let logprobs = Vec::from_iter(logits.iter().map(|logit| logit - normaliser));
    let mut scores = adjust(&logprobs, sampling);
    let mut noisy = None;
    if let Some(temperature) = sampling.temperature {
        let best = highest(&scores);
        let kept = likely_enough(&scores, best, temperature, sampling);
        let scores = scores.to_mut();
        scores.fill(f32::NEG_INFINITY);
        let noisy = noisy.insert(scores.clone());
        let mut random = fastrand::Rng::with_seed(sampling.draw.to_bits());
        for (id, weight) in kept {
            scores[id as usize] = weight.ln() + best / temperature;
            noisy[id as usize] = scores[id as usize] - (-random.f64().ln()).ln() as f32;
        }
    }
    let shift = if renormalises { log_normaliser(&scores) } else { 0.0 };
    let ranked = likeliest(noisy.as_deref().unwrap_or(&scores), count).into_iter();
    let candidate = |(id, priority): (u32, f32)| Candidate {
        id,
        logprob: logprobs[id as usize],
        score: scores[id as usize] - shift,
        priority: priority - shift,
    };
    ranked.map(candidate).filter(|candidate| candidate.score.is_finite()).collect()
}

fn choose(logits: &[f32], sampling: &Sampling) -> Option<u32> {
    let scores = adjust(logits, sampling);
    let best = highest(&scores);
    if !best.is_finite() {
        return None;
    }
    match sampling.temperature {
        Some(temperature) => draw(&scores, best, temperature, sampling),
        None => scores.iter().position(|&score| score == best).map(|id| id as u32),
    }
}

fn adjust<'a>(logits: &'a [f32], sampling: &Sampling) -> Cow<'a, [f32]> {
    let mut scores = Cow::Borrowed(logits);
    for &Adjustment { id, bias, count } in &sampling.adjustments {
        if let Some(score) = scores.to_mut().get_mut(id as usize) {
            *score += bias;
            *score = count.map_or(*score, |count| sampling.penalties.apply(*score, count));
        }
    }
    if !sampling.banned.is_empty() {
        for (scores, &word) in scores.to_mut().chunks_mut(32).zip(&*sampling.banned) {
            match word {
                0 => {}
                u32::MAX => scores.fill(f32::NEG_INFINITY),
                _ => {
                    let banned = scores.iter_mut().zip(0..).filter(|(_, bit)| word >> bit & 1 == 1);
                    banned.for_each(|(score, _)| *score = f32::NEG_INFINITY);
                }
            }
        }
    }
    if let Some(first) = sampling.timestamps_from.map(|first| scores.len().min(first as usize))
        && log_normaliser(&scores[first..]) > highest(&scores[..first])
    {
        scores.to_mut()[..first].fill(f32::NEG_INFINITY);
    }
    scores
}

fn total(kept: &[(u32, f32)]) -> f64 {
    kept.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// The tokens that top-k, top-p and min-p leave, each with its weight beside the best one's.
fn likely_enough(
    scores: &[f32],
    best: f32,
    temperature: f32,
    sampling: &Sampling,
) -> Vec<(u32, f32)> {
    // As in transformers, top-k keeps all that tie with its last.
    let last =
        likeliest(scores, sampling.top_k).pop().map_or(f32::NEG_INFINITY, |(_, score)| score);
    let floor = last.max(best - NEGLIGIBLE * temperature);
    let mut kept =
        Vec::from_iter((0..).zip(scores.iter().copied()).filter(|&(_, score)| score >= floor));
    kept.iter_mut().for_each(|(_, score)| *score = ((*score - best) / temperature).exp());
    if sampling.top_p < 1.0 {
        let all = total(&kept);
        let share = f64::from(sampling.top_p);
        // All the tokens below this weight together lie outside the nucleus.
        let floor = (all * (1.0 - share) / kept.len() as f64).min(1.0) as f32;
        kept.retain(|&(_, weight)| weight >= floor);
        let least = least_in_nucleus(kept.iter().map(|&(_, weight)| weight).collect(), all * share);
        kept.retain(|&(_, weight)| weight >= least);
    }
    kept.retain(|&(_, weight)| weight > 0.0 && weight >= sampling.min_p);
    kept
}

fn draw(scores: &[f32], best: f32, temperature: f32, sampling: &Sampling) -> Option<u32> {
    let kept = likely_enough(scores, best, temperature, sampling);
    // They lie in the order of their ids, so rounding that swaps two ranks changes no draw.
    let mut left = sampling.draw * total(&kept);
    let drawn = kept.iter().find(|&&(_, weight)| {
        left -= f64::from(weight);
        left < 0.0
    });
    drawn.or(kept.last()).map(|&(id, _)| id)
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
fn log_normaliser(logits: &[f32]) -> f32 {
    let best = highest(logits);
    let total = match berth_kernels::best_isa() {
        Some(isa) => berth_kernels::sum_of_exponentials(isa, logits, best),
        None => logits.iter().map(|logit| f64::from((logit - best).exp())).sum(),
    };
    best + total.ln() as f32
}

#[cfg(test)]
mod tests {
    use berth_core::sampling::{Penalties, token_mask};

    use super::*;

    #[test]
    fn tokens_are_drawn_in_proportion_to_their_weights() {
        // Temperature, top-k, top-p, min-p, and the weights that are left of 1, 4, 2 and 3.
        let cases = [
            (1.0, 0, 1.0, 0.0, [1, 4, 2, 3]),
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
        let logits = [0.1, 0.4, 0.2, 0.3].map(f32::ln);
        for case @ (temperature, top_k, top_p, min_p, weights) in cases {
            let total: u32 = weights.iter().sum();
            let mut counts = [0; 4];
            for step in 0..10 * total {
                let draw = (f64::from(step) + 0.5) / f64::from(10 * total);
                let temperature = Some(temperature);
                let sampling =
                    Sampling { temperature, top_k, top_p, min_p, draw, ..Sampling::default() };
                counts[choose(&logits, &sampling).unwrap() as usize] += 1;
            }
            assert_eq!(counts, weights.map(|weight| 10 * weight), "{case:?}");
        }
    }

    #[test]
    fn greedy_takes_the_first_of_the_best_that_is_allowed() {
        let banning = Sampling { banned: token_mask([1]).into(), ..Sampling::default() };
        assert_eq!(choose(&[1.0, 3.0, 3.0], &Sampling::default()), Some(1));
        assert_eq!(choose(&[1.0, 3.0, 3.0], &banning), Some(2));
        assert_eq!(choose(&[f32::NAN; 3], &Sampling::default()), None);
    }

    #[test]
    fn only_the_repetition_penalty_counts_the_prompt() {
        let counted = |(id, count)| Adjustment { id, bias: 0.0, count: Some(count) };
        let sampling = Sampling {
            adjustments: [(0, 0), (1, 0), (2, 2)].map(counted).to_vec(),
            penalties: Penalties { repetition: 2.0, presence: 0.5, frequency: 0.25 },
            ..Sampling::default()
        };
        // Token 2 has 8 / 2 - 0.5 - 2 * 0.25.
        assert_eq!(*adjust(&[4.0, -1.0, 8.0, 1.0], &sampling), [2.0, -2.0, 3.0, 1.0]);
    }
}

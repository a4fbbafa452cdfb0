//! Beam search, as transformers has it: which beams go on, and which finished answers are kept.

use berth_core::{
    generation::EarlyStopping,
    sampling::{Candidate, Picked},
};

#[derive(Clone, Copy)]
pub struct SearchSettings {
    pub width: usize,
    pub length_penalty: f32,
    pub early_stopping: EarlyStopping,
    /// How many tokens a step looks at. At least `width` of them do not end an answer.
    pub candidates: usize,
}

pub struct Search {
    pub settings: SearchSettings,
    /// Every token that a beam has had, with the index of the one before it.
    steps: Vec<(Option<usize>, Picked)>,
    /// Both have the best first.
    running: Vec<Hypothesis>,
    finished: Vec<Hypothesis>,
}

#[derive(Clone, Copy)]
struct Hypothesis {
    score: f32,
    last: Option<usize>,
}

/// How far a search has come, with the step that is being taken.
#[derive(Clone, Copy)]
pub struct Progress {
    pub tokens: usize,
    pub max_tokens: usize,
}

impl Search {
    pub fn new(settings: SearchSettings) -> Self {
        let running = vec![Hypothesis { score: 0.0, last: None }];
        Self { settings, steps: Vec::new(), running, finished: Vec::new() }
    }

    /// Takes what was picked for each beam. Returns the next beams, each as the index of one of these
    /// and a token. With none, the search is over.
    pub fn advance(
        &mut self,
        picked: &[Picked],
        end_tokens: &[u32],
        progress: Progress,
    ) -> Vec<(usize, u32)> {
        let SearchSettings { width, length_penalty, .. } = self.settings;
        let ranked = self.rank(picked);
        let parents = std::mem::take(&mut self.running);
        let mut next = Vec::new();
        for (place, (beam, Candidate { id, logprob, score, .. })) in ranked.into_iter().enumerate()
        {
            let ends = end_tokens.contains(&id) || progress.tokens >= progress.max_tokens;
            if (if ends { place } else { next.len() }) >= width {
                continue;
            }
            let last = Some(self.steps.len());
            let likeliest = picked[beam].likeliest.clone();
            let step =
                Picked { id: Some(id), logprob: Some(logprob), likeliest, candidates: Vec::new() };
            self.steps.push((parents[beam].last, step));
            if ends {
                let score = score / (progress.tokens as f32).powf(length_penalty);
                self.finished.push(Hypothesis { score, last });
            } else {
                self.running.push(Hypothesis { score, last });
                next.push((beam, id));
            }
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        self.finished.truncate(width);
        if self.may_improve(progress) { next } else { Vec::new() }
    }

    /// The best over all beams, each with its beam's index and its beam's score added.
    fn rank(&self, picked: &[Picked]) -> Vec<(usize, Candidate)> {
        let mut all = Vec::new();
        for (beam, (picked, before)) in picked.iter().zip(&self.running).enumerate() {
            // A token that a rule forces costs nothing.
            let forced = picked.id.filter(|_| picked.candidates.is_empty()).map(|id| Candidate {
                id,
                logprob: picked.logprob.unwrap_or(0.0),
                score: 0.0,
                priority: 0.0,
            });
            for mut candidate in picked.candidates.iter().copied().chain(forced) {
                candidate.score += before.score;
                candidate.priority += before.score;
                all.push((beam, candidate));
            }
        }
        all.sort_by(|(_, a), (_, b)| b.priority.total_cmp(&a.priority));
        all.truncate(self.settings.candidates);
        all.sort_by(|(_, a), (_, b)| b.score.total_cmp(&a.score));
        all
    }

    fn may_improve(&self, Progress { tokens, max_tokens }: Progress) -> bool {
        let SearchSettings { width, length_penalty, early_stopping, .. } = self.settings;
        let (Some(best), Some(worst)) = (self.running.first(), self.finished.get(width - 1)) else {
            return true;
        };
        let length = match early_stopping {
            EarlyStopping::AtOnce => return false,
            EarlyStopping::Impossible if length_penalty > 0.0 => max_tokens,
            _ => tokens,
        };
        best.score / (length as f32).powf(length_penalty) > worst.score
    }

    /// The tokens of the answer with this rank, or else of the last that it has found.
    pub fn answer(&self, rank: usize) -> Vec<&Picked> {
        let found = self.finished.get(rank).or(self.finished.last());
        let indices =
            std::iter::successors(found.and_then(|found| found.last), |&index| self.steps[index].0);
        let mut tokens = Vec::from_iter(indices.map(|index| &self.steps[index].1));
        tokens.reverse();
        tokens
    }
}

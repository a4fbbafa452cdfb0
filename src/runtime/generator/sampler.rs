//! What one sequence's next token is chosen by: its settings, its history and its random stream.

use std::collections::HashMap;

use berth_core::{
    generation::{Options, SamplingParams},
    sampling::{Adjustment, Banned, Penalties, Ranking, Sampling},
};

/// Below this, dividing by the temperature only loses precision.
const LEAST_TEMPERATURE: f32 = 1e-5;

#[derive(Clone)]
pub struct Sampler {
    /// For the next token. Its adjustments count tokens only under a penalty.
    sampling: Sampling,
    /// From a token to its adjustment.
    places: HashMap<u32, usize>,
    random: fastrand::Rng,
}

pub fn is_random(chosen: &SamplingParams) -> bool {
    chosen.sample == Some(true) && chosen.temperature.unwrap_or(1.0) >= LEAST_TEMPERATURE
}

impl Sampler {
    pub fn new(
        options: &Options,
        chosen: &SamplingParams,
        prompt: &[u32],
        random: fastrand::Rng,
    ) -> Self {
        let sampling = Sampling {
            penalties: Penalties {
                repetition: chosen.repetition_penalty.unwrap_or(1.0),
                presence: options.presence_penalty,
                frequency: options.frequency_penalty,
            },
            temperature: is_random(chosen).then_some(chosen.temperature.unwrap_or(1.0)),
            top_k: chosen.top_k.unwrap_or(0),
            top_p: chosen.top_p.unwrap_or(1.0),
            min_p: chosen.min_p.unwrap_or(0.0),
            timestamps_from: options.timestamps.map(|timestamps| timestamps.first),
            ..Sampling::default()
        };
        let mut sampler = Self { sampling, places: HashMap::new(), random };
        for &(id, bias) in &options.logit_bias {
            sampler.adjustment(id).bias += bias;
        }
        if sampler.sampling.penalties.repetition != 1.0 {
            prompt.iter().for_each(|&id| sampler.adjustment(id).count = Some(0));
        }
        sampler
    }

    /// For another answer to the same prompt.
    pub fn with_stream(&self, random: fastrand::Rng) -> Self {
        Self { random, ..self.clone() }
    }

    /// For the beam with this index, which has had these tokens since the prompt.
    pub fn for_beam(&self, beam: usize, answer: &[u32], ranking: Ranking) -> Self {
        let mut sampler = self.clone();
        answer.iter().for_each(|&id| sampler.accept(id));
        sampler.random = fastrand::Rng::with_seed(sampler.random.u64(..) ^ beam as u64);
        sampler.sampling.ranking = Some(ranking);
        sampler
    }

    pub fn is_random(&self) -> bool {
        self.sampling.temperature.is_some()
    }

    /// For the next token, or for the one after it if the next is `awaited`.
    pub fn sampling(
        &self,
        banned: Banned,
        biases: impl Iterator<Item = (u32, f32)>,
        awaited: Option<usize>,
    ) -> Sampling {
        let mut random = self.random.clone();
        if awaited.is_some() {
            random.f64();
        }
        let awaited = awaited.filter(|_| self.is_penalised());
        let mut sampling =
            Sampling { banned, awaited, draw: random.f64(), ..self.sampling.clone() };
        let mut added = HashMap::new();
        for (id, bias) in biases {
            match self.places.get(&id) {
                Some(&place) => sampling.adjustments[place].bias += bias,
                None => *added.entry(id).or_insert(0.0) += bias,
            }
        }
        sampling.adjustments.extend(added.into_iter().map(|(id, bias)| Adjustment {
            id,
            bias,
            count: None,
        }));
        sampling
    }

    pub fn accept(&mut self, id: u32) {
        self.random.f64();
        if self.is_penalised() {
            *self.adjustment(id).count.get_or_insert(0) += 1;
        }
    }

    fn is_penalised(&self) -> bool {
        self.sampling.penalties != Penalties::NONE
    }

    fn adjustment(&mut self, id: u32) -> &mut Adjustment {
        let all = &mut self.sampling.adjustments;
        let place = self.places.entry(id).or_insert_with(|| {
            all.push(Adjustment { id, bias: 0.0, count: None });
            all.len() - 1
        });
        &mut all[*place]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(options: &Options, repetition_penalty: Option<f32>) -> Sampler {
        let params = SamplingParams { repetition_penalty, ..SamplingParams::default() };
        Sampler::new(options, &params, &[0, 1], fastrand::Rng::with_seed(1))
    }

    #[test]
    fn a_draw_is_the_same_whether_or_not_the_token_before_is_known() {
        let mut sampler = sampler(&Options::default(), None);
        let first = sampler.sampling(Sampling::default().banned, [].into_iter(), None).draw;
        let ahead = sampler.sampling(Sampling::default().banned, [].into_iter(), Some(0)).draw;
        sampler.accept(5);
        assert_eq!(sampler.sampling(Sampling::default().banned, [].into_iter(), None).draw, ahead);
        assert_ne!(first, ahead);
    }

    #[test]
    fn a_token_has_one_adjustment_for_its_bias_and_its_count() {
        let options = Options { logit_bias: vec![(2, 0.5), (3, -1.0)], ..Options::default() };
        let mut sampler = sampler(&options, Some(2.0));
        [2, 2, 1].into_iter().for_each(|id| sampler.accept(id));
        let adjustments =
            sampler.sampling(Sampling::default().banned, [].into_iter(), None).adjustments;
        let found = Vec::from_iter(adjustments.iter().map(|each| (each.id, each.bias, each.count)));
        assert_eq!(
            found,
            [(2, 0.5, Some(2)), (3, -1.0, None), (0, 0.0, Some(0)), (1, 0.0, Some(1))]
        );
    }
}

//! Holds a device's sampling to the host's, over each kind of setting.

use berth_core::sampling::{Adjustment, Choice, Penalties, Pick, Sampling, likeliest, token_mask};
use tch::{Kind, Tensor};

use super::{host, results};
use crate::options::{Result, TensorOptions};

/// How far rounding may move a draw.
const SLACK: f64 = 1e-4;

/// Infinite if it picks another token, and otherwise how far off its log-probabilities are. `sample`
/// also gets the results of the step before, if it `may_await` them.
pub fn error(
    sample: impl Fn(&Tensor, &[Pick], Option<&Tensor>) -> Result<Tensor>,
    width: usize,
    may_await: bool,
    options: TensorOptions,
) -> Result<f64> {
    let mut random = fastrand::Rng::with_seed(0);
    let logits = Vec::from_iter((0..width).map(|_| -(1.0 - random.f32()).ln() - 2.0));
    let on_device = options.send(&logits)?.f_to_kind(options.kind)?;
    let logits = Vec::<f32>::try_from(on_device.f_to_kind(Kind::Float)?)?;
    let best = [0, 1, 2].map(|rank| likeliest(&logits, 3)[rank.min(width - 1)].0);

    let mut samplings = cases(best, width);
    samplings.retain(|sampling| may_await || sampling.awaited.is_none());
    samplings.iter_mut().for_each(|sampling| sampling.draw = 0.05 + 0.9 * random.f64());
    let choices = samplings.into_iter().map(Choice::Sampled).chain([Choice::Given(0)]);
    let counts = [Some(3), None, Some(0)].into_iter().cycle();
    let picks =
        Vec::from_iter(choices.zip(counts).map(|(choice, logprobs)| Pick { choice, logprobs }));
    let earlier = options.send(&best.map(|id| [id as i32, 0]).concat())?.f_view([-1, 2])?;
    let all = on_device.f_repeat([picks.len() as i64, 1])?;
    let picked = results::read(&sample(&all, &picks, may_await.then_some(&earlier))?, &picks)?;

    let mut worst = 0_f32;
    for (pick, actual) in picks.iter().zip(picked) {
        let on_host = |shift| match &pick.choice {
            Choice::Given(id) => Some(*id),
            Choice::Sampled(sampling) => {
                let sampling = Sampling { draw: sampling.draw + shift, ..settled(sampling, &best) };
                host::pick(&logits, &Pick { choice: Choice::Sampled(sampling), logprobs: None }).id
            }
        };
        let Some(id) =
            actual.id.filter(|&id| (on_host(-SLACK)..=on_host(SLACK)).contains(&Some(id)))
        else {
            return Ok(f64::INFINITY);
        };
        let wanted =
            host::pick(&logits, &Pick { choice: Choice::Given(id), logprobs: pick.logprobs });
        // Tokens that tie may come in any order.
        let scores = |likeliest: &[(u32, f32)]| {
            Vec::from_iter(likeliest.iter().map(|&(id, _)| logits.get(id as usize)))
        };
        if scores(&actual.likeliest) != scores(&wanted.likeliest) {
            return Ok(f64::INFINITY);
        }
        let likeliest = actual.likeliest.iter().zip(&wanted.likeliest).map(|(a, b)| (a.1, b.1));
        for (actual, wanted) in likeliest.chain(actual.logprob.zip(wanted.logprob)) {
            worst =
                worst.max(if actual.is_nan() { f32::INFINITY } else { (actual - wanted).abs() });
        }
    }
    Ok(worst.into())
}

fn cases(best: [u32; 3], width: usize) -> Vec<Sampling> {
    let adjustments = vec![
        Adjustment { id: best[0], bias: 0.5, count: Some(2) },
        Adjustment { id: width as u32, bias: 99.0, count: None },
    ];
    let penalties = Penalties { repetition: 1.3, presence: 0.5, frequency: 0.7 };
    let penalised = Sampling { adjustments, penalties, ..Sampling::default() };
    let random = |temperature, top_k, top_p, min_p| Sampling {
        temperature: Some(temperature),
        top_k,
        top_p,
        min_p,
        ..Sampling::default()
    };
    vec![
        Sampling::default(),
        Sampling { banned: token_mask([best[0]]).into(), ..Sampling::default() },
        Sampling { temperature: Some(0.6), ..penalised.clone() },
        Sampling { temperature: Some(0.4), awaited: Some(0), ..penalised.clone() },
        Sampling { awaited: Some(1), ..penalised.clone() },
        penalised,
        random(1.0, 0, 1.0, 0.0),
        random(2.0, 7, 1.0, 0.0),
        random(0.7, 0, 0.8, 0.0),
        random(1.5, 0, 1.0, 0.1),
        random(1.2, 40, 0.6, 0.01),
        random(1.0, width + 1, 1e-6, 0.0),
    ]
}

/// As it would be if the token that it awaits were known.
fn settled(sampling: &Sampling, earlier: &[u32]) -> Sampling {
    let mut settled = sampling.clone();
    if let Some(id) = settled.awaited.take().map(|pick| earlier[pick]) {
        match settled.adjustments.iter_mut().find(|each| each.id == id) {
            Some(known) => *known.count.get_or_insert(0) += 1,
            None => settled.adjustments.push(Adjustment { id, bias: 0.0, count: Some(1) }),
        }
    }
    settled
}

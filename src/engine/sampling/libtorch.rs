//! Sampling on a GPU with libtorch's own operations.

use berth_core::sampling::{Choice, Pick, Sampling};
use tch::{Kind, Tensor};

use super::results;
use crate::options::{Result, TensorOptions};

/// Gives what [`results`] describes. Nothing may be awaited.
pub fn pick(logits: &Tensor, picks: &[Pick], options: TensorOptions) -> Result<Tensor> {
    let logits = logits.f_to_kind(Kind::Float)?;
    let greedy = Sampling::default();
    let (given, samplings): (Vec<i64>, Vec<&Sampling>) = picks
        .iter()
        .map(|pick| match &pick.choice {
            &Choice::Given(id) => (i64::from(id), &greedy),
            Choice::Sampled(sampling) => (-1, sampling),
        })
        .unzip();
    let scores = adjust(&logits, &samplings, options)?;
    let (best, mut ids) = scores.f_max_dim(1, true)?;
    // Only these rows, since a draw takes several times the memory of its scores.
    let (rows, random): (Vec<usize>, Vec<&Sampling>) = samplings
        .into_iter()
        .enumerate()
        .filter(|(_, sampling)| sampling.temperature.is_some())
        .unzip();
    if !rows.is_empty() {
        let rows = options.indices(rows)?;
        let gaps = scores.f_index_select(0, &rows)?.f_sub_(&best.f_index_select(0, &rows)?)?;
        _ = ids.f_index_copy_(0, &rows, &draw(&gaps, &random, options)?)?;
    }
    let given = options.send(&given)?.f_unsqueeze(1)?;
    let is_chosen = best.f_isfinite()?.f_logical_and(&given.f_lt(0)?)?;
    report(&logits, &ids.f_where_self(&is_chosen, &given)?, picks)
}

fn column<T: tch::kind::Element>(
    samplings: &[&Sampling],
    read: impl Fn(&Sampling) -> T,
    options: TensorOptions,
) -> Result<Tensor> {
    Ok(options.send(&Vec::from_iter(samplings.iter().copied().map(read)))?.f_unsqueeze(1)?)
}

fn adjust(logits: &Tensor, samplings: &[&Sampling], options: TensorOptions) -> Result<Tensor> {
    let width = logits.size2()?.1 as usize;
    let mut adjusted = Vec::new();
    let mut terms = Vec::new();
    for (row, sampling) in samplings.iter().enumerate() {
        let place = |id: u32| ((id as usize) < width).then_some(row * width + id as usize);
        let penalties = sampling.penalties;
        for each in sampling.adjustments.iter().filter(|each| place(each.id).is_some()) {
            adjusted.extend(place(each.id));
            terms.push(each.bias);
            terms.extend(
                each.count
                    .map_or([1.0, 0.0], |count| [penalties.repetition, penalties.cost(count)]),
            );
        }
    }
    let scores = logits.f_nan_to_num(f64::NEG_INFINITY, f64::INFINITY, f64::NEG_INFINITY)?;
    let mut flat = scores.f_view([-1])?;
    if !adjusted.is_empty() {
        let places = options.indices(adjusted)?;
        let terms = options.send(&terms)?.f_view([-1, 3])?;
        let biased = flat.f_index_select(0, &places)?.f_add(&terms.f_select(1, 0)?)?;
        let repetition = terms.f_select(1, 1)?;
        let scaled = biased
            .f_mul(&repetition)?
            .f_where_self(&biased.f_lt(0)?, &biased.f_div(&repetition)?)?;
        _ = flat.f_index_copy_(0, &places, &scaled.f_sub(&terms.f_select(1, 2)?)?)?;
    }
    let words = width.div_ceil(32);
    if samplings.iter().any(|sampling| !sampling.banned.is_empty()) {
        let rows = samplings
            .iter()
            .map(|sampling| sampling.banned.iter().chain(std::iter::repeat(&0)).take(words));
        let masks = options.send(&Vec::from_iter(rows.flatten().map(|&word| word as i32)))?;
        let bits = options.send(&Vec::from_iter((0..32).map(|bit| 1_i32 << bit)))?;
        let banned = masks.f_unsqueeze(1)?.f_bitwise_and_tensor(&bits)?.f_ne(0)?;
        let banned = banned.f_view([samplings.len() as i64, -1])?.f_narrow(1, 0, width as i64)?;
        return Ok(scores.f_masked_fill(&banned, f64::NEG_INFINITY)?);
    }
    Ok(scores)
}

/// `gaps` are the scores less each row's best.
fn draw(gaps: &Tensor, samplings: &[&Sampling], options: TensorOptions) -> Result<Tensor> {
    let width = gaps.size2()?.1 as usize;
    let temperature = column(samplings, |sampling| sampling.temperature.unwrap_or(1.0), options)?;
    let weights = gaps.f_div(&temperature)?.f_exp_()?;
    let mut least = column(samplings, |sampling| sampling.min_p, options)?;
    if samplings.iter().any(|sampling| sampling.top_k > 0 || sampling.top_p < 1.0) {
        let (mut sorted, _) = weights.f_sort(1, true)?;
        let last = |sampling: &Sampling| sampling.top_k.wrapping_sub(1).min(width - 1) as i64;
        let last_of_k = sorted.f_gather(1, &column(samplings, last, options)?, false)?;
        let sums = sorted
            .f_masked_fill_(&sorted.f_lt_tensor(&last_of_k)?, 0.0)?
            .f_cumsum(1, Kind::Double)?;
        let share = column(samplings, |sampling| sampling.top_p, options)?;
        let last_of_p = sorted.f_gather(1, &first_to_reach(&sums, &share)?, false)?;
        least = least.f_maximum(&last_of_k)?.f_maximum(&last_of_p)?;
    }
    let sums =
        weights.f_masked_fill(&weights.f_lt_tensor(&least)?, 0.0)?.f_cumsum(1, Kind::Double)?;
    first_to_reach(&sums, &column(samplings, |sampling| sampling.draw.max(f64::EPSILON), options)?)
}

/// Where each row of running sums reaches its share of the last.
fn first_to_reach(sums: &Tensor, shares: &Tensor) -> Result<Tensor> {
    let wanted = sums.f_narrow(1, -1, 1)?.f_mul(shares)?;
    Ok(sums.f_lt_tensor(&wanted)?.f_sum_dim_intlist(1, true, Kind::Int64)?)
}

fn report(logits: &Tensor, ids: &Tensor, picks: &[Pick]) -> Result<Tensor> {
    let (rows, width) = logits.size2()?;
    let pairs = results::width(picks) as i64 / 2;
    let mut tokens = ids.shallow_clone();
    let mut logprobs = Tensor::f_zeros([rows, 1], (Kind::Float, logits.device()))?;
    if picks.iter().any(|pick| pick.logprobs.is_some()) {
        let all = logits.f_log_softmax(1, Kind::Float)?;
        let (_, likeliest) = all.f_topk((pairs - 1).min(width), 1, true, true)?;
        tokens = Tensor::f_cat(&[tokens, likeliest], 1)?;
        logprobs = all.f_gather(1, &tokens.f_clamp(0, width - 1)?, false)?;
    }
    let both =
        Tensor::f_stack(&[tokens.f_to_kind(Kind::Int)?, logprobs.f_view_dtype(Kind::Int)?], 2)?
            .f_flatten(1, 2)?;
    Ok(both.f_pad([0, 2 * pairs - both.size2()?.1], "constant", -1.0)?)
}

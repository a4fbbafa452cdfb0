//! MLPs and mixtures of them, by libtorch.

use berth_checkpoint::spec::{Clamp, ExpertsSpec, MlpSpec, Routing};
use tch::{Kind, Tensor};

use crate::{options::Result, pointwise::activate, segments::Segments, weights::Weights};

/// `block_input` is what the spec's own names.
pub fn dense(
    weights: &Weights,
    spec: &MlpSpec,
    x: &Tensor,
    block_input: Option<Tensor>,
    segments: &Segments<'_>,
) -> Result<Tensor> {
    let mut parts = weights.project(&spec.input, x, segments)?;
    let mut gates = parts.remove(0);
    let mut values = parts.pop().or(block_input);
    if let (Some(Clamp { limit, slope }), Some(values)) = (spec.clamp, &mut values) {
        _ = gates.f_clamp_max_(limit)?;
        _ = values.f_clamp_(-limit, limit)?.f_add_scalar_(1.0)?.f_mul_(&gates)?;
        _ = gates.f_mul_scalar_(slope)?;
    }
    let mut y = activate(gates, spec.activation)?;
    if let Some(values) = values {
        _ = y.f_mul_(&values)?;
    }
    weights.layers[spec.output].linear(&y, segments)
}

/// The router reads `routed`, and the experts `x`. Each expert that has any rows runs once.
pub fn mixture(
    weights: &Weights,
    spec: &ExpertsSpec,
    [routed, x]: [&Tensor; 2],
    segments: &Segments<'_>,
) -> Result<Tensor> {
    let (shares, experts) = route(weights, spec, routed, segments)?;
    let (experts, order) = experts.f_flatten(0, 1)?.f_sort_stable(true, 0, false)?;
    let shares = shares.f_flatten(0, 1)?.f_index_select(0, &order)?.f_unsqueeze(1)?;
    let rows = order.f_floor_divide_scalar(spec.chosen as i64)?;
    let gathered = x.f_index_select(0, &rows)?;
    let on_host = Vec::<Vec<i64>>::try_from(
        Tensor::f_stack(&[experts, rows], 1)?.f_to_device(tch::Device::Cpu)?,
    )?;
    let adapters = Vec::from_iter(
        segments.sequences.iter().flat_map(|&(adapter, rows)| std::iter::repeat_n(adapter, rows)),
    );
    let mut results = Vec::new();
    let mut start = 0;
    for group in on_host.chunk_by(|a, b| a[0] == b[0]) {
        let segments =
            weights.segments(group.iter().map(|pair| (adapters[pair[1] as usize], 1)))?;
        let own = gathered.f_narrow(0, start, group.len() as i64)?;
        results.push(dense(weights, &spec.experts[group[0][0] as usize], &own, None, &segments)?);
        start += group.len() as i64;
    }
    // Adding each to its row in place would be in no fixed order on a GPU.
    let weighted = Tensor::f_cat(&results, 0)?.f_mul(&shares)?;
    let by_row = weighted.f_empty_like()?.f_index_copy_(0, &order, &weighted)?;
    let by_row = by_row.f_unflatten(0, [-1, spec.chosen as i64])?;
    Ok(by_row.f_sum_dim_intlist(1, false, Kind::Float)?.f_to_kind(weights.options.kind)?)
}

/// Each row's weights in FP32, and its experts.
fn route(
    weights: &Weights,
    spec: &ExpertsSpec,
    x: &Tensor,
    segments: &Segments<'_>,
) -> Result<(Tensor, Tensor)> {
    let scores = weights.project(&spec.router, x, segments)?.remove(0);
    let scores = scores.f_to_kind(Kind::Float)?.f_mul_scalar(spec.router_scale)?;
    let (best, experts) = scores.f_topk(spec.chosen as i64, 1, true, true)?;
    let mut shares = match spec.routing {
        Routing::SoftmaxOfAll => scores.f_softmax(1, Kind::Float)?.f_gather(1, &experts, false)?,
        Routing::SoftmaxOfChosen => best.f_softmax(1, Kind::Float)?,
        Routing::Sigmoid => best.f_sigmoid()?,
    };
    if let Some(gains) = spec.gains {
        _ = shares.f_mul_(&weights.parameter(gains)?.f_take(&experts)?)?;
    }
    Ok((shares, experts))
}

//! What a decoder's attention shares with an encoder's.

use berth_checkpoint::spec::{AttentionSpec, RelativePositions};
use tch::{Kind, Tensor};

use crate::{options::Result, pointwise::soft_cap, weights::Weights};

/// What is done to the scores before the softmax. The tensors have a number for each head.
#[derive(Default)]
pub struct Scoring {
    pub scale: f64,
    pub soft_cap: Option<f64>,
    pub slopes: Option<Tensor>,
    pub sinks: Option<Tensor>,
}

impl Scoring {
    pub fn new(weights: &Weights, spec: &AttentionSpec) -> Result<Self> {
        let heads = spec.heads / weights.shard.count;
        let own =
            |all: &Vec<f32>| weights.options.send(&all[weights.shard.index * heads..][..heads]);
        Ok(Self {
            scale: spec.scale,
            soft_cap: spec.soft_cap,
            slopes: spec.slopes.as_ref().map(own).transpose()?,
            sinks: spec.sinks.map(|module| weights.parameter(module)).transpose()?,
        })
    }
}

/// Buckets by this shard's heads.
pub fn own_biases(weights: &Weights, relative: &RelativePositions) -> Result<Tensor> {
    let mut parts = weights.parameter(relative.table)?.f_chunk(weights.shard.count as i64, 1)?;
    Ok(parts.swap_remove(weights.shard.index).f_to_kind(weights.options.kind)?)
}

/// A flat row for each token of `queries`, which are tokens by heads by head size.
pub fn empty_output(queries: &Tensor) -> Result<Tensor> {
    let (tokens, heads, size) = queries.size3()?;
    Ok(Tensor::f_empty([tokens, heads * size], (queries.kind(), queries.device()))?)
}

/// The inputs and the answer are sequences by heads by tokens by head size. Query heads that share
/// keys may count as one head, with a row of each for every token.
pub fn by_libtorch(
    [q, k, v]: [Tensor; 3],
    mask: &Option<Tensor>,
    scoring: &Scoring,
) -> Result<Tensor> {
    if let Scoring { scale, soft_cap: None, slopes: None, sinks: None } = *scoring {
        let mask = mask.as_ref();
        return Ok(Tensor::f_scaled_dot_product_attention(
            &q, &k, &v, mask, 0.0, false, scale, false,
        )?);
    }
    let (_, heads, rows, _) = q.size4()?;
    let by_row = |by_head: &Tensor| {
        let sharing = by_head.numel() as i64 / heads;
        by_head.f_view([heads, sharing, 1])?.f_repeat([1, rows / sharing, 1])
    };
    let keys = k.f_to_kind(Kind::Float)?.f_transpose(2, 3)?;
    let mut scores = q.f_to_kind(Kind::Float)?.f_matmul(&keys)?.f_mul_scalar_(scoring.scale)?;
    if let Some(cap) = scoring.soft_cap {
        scores = soft_cap(&scores, cap)?;
    }
    if let Some(slopes) = &scoring.slopes {
        // What a whole row gains makes no difference.
        let positions = Tensor::f_arange(k.size4()?.2, (Kind::Float, k.device()))?;
        _ = scores.f_addcmul_(&by_row(slopes)?, &positions)?;
    }
    if let Some(mask) = mask {
        _ = scores.f_add_(mask)?;
    }
    let mut total = scores.f_logsumexp([3], true)?;
    if let Some(sinks) = &scoring.sinks {
        total = total.f_logaddexp(&by_row(sinks)?)?;
    }
    Ok(scores.f_sub_(&total)?.f_exp_()?.f_to_kind(v.kind())?.f_matmul(&v)?)
}

//! The layers of a head, or of the connector between a tower and its decoder.

use berth_checkpoint::spec::{AttentionPool, Splade, Stage, Verdict};
use tch::{Kind, Tensor};

use crate::{
    attend::{Scoring, by_libtorch},
    options::Result,
    weights::Weights,
};

/// For rows that all have one adapter, or none.
pub fn apply(weights: &Weights, stages: &[Stage], mut x: Tensor, adapter: u64) -> Result<Tensor> {
    let linear = |module: usize, x: &Tensor| {
        weights.linear_alone(
            module,
            &x.f_to_kind(weights.options.kind)?,
            &weights.one_segment(adapter, x)?,
        )
    };
    let norm = |module, x: &Tensor| {
        let x = x.f_to_kind(weights.options.kind)?;
        weights.norm(Some(module), x.shallow_clone(), &weights.one_segment(adapter, &x)?)
    };
    let activate = |x, activation| weights.activate(x, activation);
    for stage in stages {
        x = match *stage {
            Stage::Linear(module, activation) => activate(linear(module, &x)?, activation)?,
            Stage::Norm(module) => norm(module, &x)?,
            Stage::Residual(module, activation, None) => {
                activate(linear(module, &x)?, activation)?.f_add(&x)?
            }
            Stage::Residual(module, activation, Some(bypass)) => {
                activate(linear(module, &x)?, activation)?.f_add(&linear(bypass, &x)?)?
            }
            Stage::LogOdds(Verdict { yes, no }) => {
                let logits = weights.finish_logits(x.f_to_kind(Kind::Float)?)?;
                let of = |token: usize| logits.f_narrow(1, token as i64, 1);
                match no {
                    Some(no) => of(yes)?.f_sub(&of(no)?)?,
                    None => of(yes)?.f_contiguous()?,
                }
            }
            Stage::Splade(Splade { is_sum, is_damped_twice }) => {
                // The logarithm keeps the order, so only the largest needs it.
                let x = if is_sum { x } else { x.f_amax(0, true)? };
                let mut damped = x.f_to_kind(Kind::Float)?.f_relu_()?.f_log1p_()?;
                if is_damped_twice {
                    _ = damped.f_log1p_()?;
                }
                damped.f_sum_dim_intlist(0, true, None)?
            }
            Stage::Mlp { norm: first, input, activation, output } => {
                linear(output, &activate(linear(input, &norm(first, &x)?)?, activation)?)?
                    .f_add(&x)?
            }
            Stage::AttentionPool(AttentionPool { probe, qkv: [q, k, v], heads, output }) => {
                let by_head = |module, x: &Tensor| -> Result<Tensor> {
                    Ok(linear(module, x)?.f_unflatten(1, [heads as i64, -1])?.f_transpose(0, 1)?)
                };
                let query = by_head(q, &weights.parameter(probe)?.f_unsqueeze(0)?)?;
                let scale = 1.0 / (query.size3()?.2 as f64).sqrt();
                let inputs = [query, by_head(k, &x)?, by_head(v, &x)?];
                let mixed = by_libtorch(inputs, &None, &Scoring { scale, ..Scoring::default() })?;
                linear(output, &mixed.f_reshape([1, -1])?)?
            }
            Stage::UnitLength => {
                let x = x.f_to_kind(Kind::Float)?;
                x.f_div(&x.f_norm_scalaropt_dim(2, [1], true)?.f_clamp_min(1e-12)?)?
            }
        };
    }
    Ok(x)
}

//! From the last layer's states to what each sequence asked for. Each adapter's head runs by
//! itself, since it has its own number of labels.

use berth_checkpoint::spec::{Pooling, Splade, Stage, Verdict};
use tch::{Kind, Tensor};

use super::{Matrix, Sequence};
use crate::{
    download::Download,
    options::{Result, TensorOptions},
    transfer::floats,
    weights::Weights,
};

/// Results that may still be on their way from a GPU. Each has the rows of some sequences.
pub struct Outputs(Vec<(Download, Vec<usize>)>);

pub fn start(weights: &Weights, states: &Tensor, batch: &[&Sequence]) -> Result<Outputs> {
    let mut outputs = Vec::new();
    let mut start = 0;
    let is_sparse = |sequence: &Sequence| weights.spec.is_sparse(sequence.head);
    for run in batch.chunk_by(|a, b| (a.adapter, a.head) == (b.adapter, b.head) && !is_sparse(a)) {
        let mut rows = Vec::new();
        for sequence in run {
            rows.extend(sequence.read.iter().map(|token| start + token));
            start += sequence.ids.len();
        }
        let mut x = states.f_index_select(0, &weights.options.indices(rows)?)?;
        let mut counts = Vec::from_iter(run.iter().map(|sequence| sequence.read.len()));
        let pooling = weights.spec.pooling(run[0].head);
        if !pooling.is_empty() {
            x = pool(&x, run, pooling, weights.options)?;
        }
        if !pooling.is_empty() || is_sparse(run[0]) {
            counts.fill(1);
        }
        outputs.push((Download::start(&apply_stages(weights, x, run[0])?, Kind::Float)?, counts));
    }
    Ok(Outputs(outputs))
}

impl Outputs {
    pub(super) fn finish(self) -> Result<Vec<Matrix>> {
        let mut matrices = Vec::new();
        for (download, counts) in self.0 {
            let output = download.finish()?;
            let width = output.size2()?.1 as usize;
            let mut values = floats(&output)?;
            for rows in counts {
                let values = values.split_off(..rows * width).unwrap_or_default().to_vec();
                matrices.push(Matrix { width, values });
            }
        }
        Ok(matrices)
    }
}

fn apply_stages(weights: &Weights, mut x: Tensor, sequence: &Sequence) -> Result<Tensor> {
    let segments = weights.segments([(sequence.adapter, x.size2()?.0 as usize)].into_iter())?;
    let linear = |module: usize, x: &Tensor| {
        weights.linear_alone(module, &x.f_to_kind(weights.options.kind)?, &segments)
    };
    let activate = |x, activation| weights.activate(x, activation);
    for stage in weights.spec.stages(sequence.head) {
        x = match *stage {
            Stage::Linear(module, activation) => activate(linear(module, &x)?, activation)?,
            Stage::Norm(module) => weights.norm(Some(module), x, &segments)?,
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
            Stage::UnitLength => {
                let x = x.f_to_kind(Kind::Float)?;
                x.f_div(&x.f_norm_scalaropt_dim(2, [1], true)?.f_clamp_min(1e-12)?)?
            }
        };
    }
    Ok(x)
}

/// `states` has the rows that each sequence reads. The sums are in FP32.
fn pool(
    states: &Tensor,
    run: &[&Sequence],
    modes: &[Pooling],
    options: TensorOptions,
) -> Result<Tensor> {
    let states = states.f_to_kind(Kind::Float)?;
    let counts = options.indices(run.iter().map(|sequence| sequence.read.len()))?;
    let reduce = |rows: &Tensor, how, initial: f64| {
        Tensor::f_segment_reduce(rows, how, Some(&counts), None, None, 0, true, initial)
    };
    let sum = |rows: &Tensor| reduce(rows, "sum", 0.0);
    let ends = || counts.f_cumsum(0, Kind::Int64);
    let vectors = modes.iter().map(|mode| {
        Ok(match mode {
            Pooling::Cls => states.f_index_select(0, &ends()?.f_sub(&counts)?)?,
            Pooling::LastToken => states.f_index_select(0, &ends()?.f_sub_scalar(1)?)?,
            Pooling::Max => reduce(&states, "max", f64::NEG_INFINITY)?,
            Pooling::Mean => sum(&states)?.f_div(&counts.f_unsqueeze(1)?)?,
            Pooling::RootMean => sum(&states)?.f_div(&counts.f_unsqueeze(1)?.f_sqrt()?)?,
            Pooling::WeightedMean => {
                let shares =
                    run.iter().flat_map(|sequence| &sequence.read).map(|token| (token + 1) as f32);
                let shares = options.send(&Vec::from_iter(shares))?.f_unsqueeze(1)?;
                sum(&states.f_mul(&shares)?)?.f_div(&sum(&shares)?)?
            }
        })
    });
    Ok(Tensor::f_cat(&vectors.collect::<Result<Vec<_>>>()?, 1)?)
}

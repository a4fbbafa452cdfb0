//! From the last layer's states to what each sequence asked for. Each adapter's head runs by
//! itself, since it has its own number of labels.

use berth_checkpoint::spec::{Pooling, Stage};
use tch::{Kind, Tensor};

use super::{Matrix, Sequence};
use crate::{layer::activate, options::Result, transfer, weights::Weights};

pub fn read(weights: &Weights, states: &Tensor, batch: &[&Sequence]) -> Result<Vec<Matrix>> {
    let mut outputs = Vec::new();
    let mut start = 0;
    for run in batch.chunk_by(|a, b| (a.adapter, a.head) == (b.adapter, b.head)) {
        let mut rows = Vec::new();
        for sequence in run {
            rows.extend(sequence.read.iter().map(|token| start + token));
            start += sequence.ids.len();
        }
        let mut x = states.f_index_select(0, &weights.options.indices(rows)?)?;
        let pooling = weights.spec.pooling(run[0].head);
        if !pooling.is_empty() {
            x = pool(&x, run, pooling)?;
        }
        outputs.push((run, apply_stages(weights, x, run[0])?));
    }
    // Only now, since a copy from a GPU waits for all that came before it.
    let mut matrices = Vec::new();
    let mut buffer = Vec::new();
    for (run, output) in outputs {
        let width = output.size2()?.1 as usize;
        let mut values = transfer::to_floats(&output, &mut buffer)?;
        let is_pooled = !weights.spec.pooling(run[0].head).is_empty();
        for sequence in run {
            let rows = if is_pooled { 1 } else { sequence.read.len() };
            let values = values.split_off(..rows * width).unwrap_or_default().to_vec();
            matrices.push(Matrix { width, values });
        }
    }
    Ok(matrices)
}

fn apply_stages(weights: &Weights, mut x: Tensor, sequence: &Sequence) -> Result<Tensor> {
    let segments = weights.segments([(sequence.adapter, x.size2()?.0 as usize)].into_iter())?;
    let linear = |module: usize, x: &Tensor| {
        weights.layers[module].linear_alone(&x.f_to_kind(weights.options.kind)?, &segments)
    };
    for stage in weights.spec.stages(sequence.head) {
        x = match *stage {
            Stage::Linear(module, activation) => activate(linear(module, &x)?, activation)?,
            Stage::Norm(module) => weights.layers[module].norm(&x, &segments)?,
            Stage::Residual(module, activation, None) => {
                activate(linear(module, &x)?, activation)?.f_add(&x)?
            }
            Stage::Residual(module, activation, Some(bypass)) => {
                activate(linear(module, &x)?, activation)?.f_add(&linear(bypass, &x)?)?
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
fn pool(states: &Tensor, run: &[&Sequence], modes: &[Pooling]) -> Result<Tensor> {
    let counts: Vec<i64> = run.iter().map(|sequence| sequence.read.len() as i64).collect();
    let mut vectors = Vec::new();
    let states = states.f_to_kind(Kind::Float)?.f_split_with_sizes(counts, 0)?;
    for (sequence, tokens) in run.iter().zip(states) {
        let count = sequence.read.len() as f64;
        let sum = || tokens.f_sum_dim_intlist(0, false, Kind::Float);
        for mode in modes {
            vectors.push(match mode {
                Pooling::Cls => tokens.f_select(0, 0)?,
                Pooling::LastToken => tokens.f_select(0, -1)?,
                Pooling::Max => tokens.f_amax(0, false)?,
                Pooling::Mean => sum()?.f_div_scalar(count)?,
                Pooling::RootMean => sum()?.f_div_scalar(count.sqrt())?,
                Pooling::WeightedMean => {
                    let shares: Vec<f32> =
                        sequence.read.iter().map(|token| (token + 1) as f32).collect();
                    let total = f64::from(shares.iter().sum::<f32>());
                    let shares = Tensor::f_from_slice(&shares)?.f_to_device(tokens.device())?;
                    shares.f_matmul(&tokens)?.f_div_scalar(total)?
                }
            });
        }
    }
    Ok(Tensor::f_cat(&vectors, 0)?.f_view([run.len() as i64, -1])?)
}

//! From the last layer's states to what each sequence asked for. Each adapter's head runs by
//! itself, since it has its own number of labels.

use berth_checkpoint::spec::Pooling;
use tch::{Kind, Tensor};

use super::{Matrix, Sequence};
use crate::{
    download::Download,
    options::{Result, TensorOptions},
    stages,
    transfer::floats,
    weights::Weights,
};

/// Results that may still be on their way from a GPU. Each has the rows of some sequences.
#[derive(Default)]
pub struct Outputs(Vec<(Download, Vec<Share>)>);

/// One sequence's part of a result.
struct Share {
    /// Its place in the batch.
    place: usize,
    rows: usize,
}

impl Outputs {
    /// `states` has the rows that the sequences at these places of the batch read.
    pub(super) fn add(
        &mut self,
        weights: &Weights,
        states: &Tensor,
        batch: &[&Sequence],
        places: &[usize],
    ) -> Result<()> {
        let spec = &weights.spec;
        let mut start = 0;
        let go_together = |&a: &usize, &b: &usize| {
            let [a, b] = [batch[a], batch[b]];
            (a.adapter, a.head) == (b.adapter, b.head) && !spec.reduces_rows(a.head)
        };
        for places in places.chunk_by(go_together) {
            let run = Vec::from_iter(places.iter().map(|&place| batch[place]));
            let Sequence { head, adapter, .. } = *run[0];
            let rows = run.iter().map(|sequence| sequence.read.len() as i64).sum();
            let mut x = states.f_narrow(0, start, rows)?;
            start += rows;
            let pooling = spec.pooling(head);
            if !pooling.is_empty() {
                x = pool(&x, &run, pooling, weights.options)?;
            }
            let is_reduced = !pooling.is_empty() || spec.reduces_rows(head);
            let share = |&place: &usize| Share {
                place,
                rows: if is_reduced { 1 } else { batch[place].read.len() },
            };
            let result = stages::apply(weights, spec.stages(head), x, adapter)?;
            self.0
                .push((Download::start(&result, Kind::Float)?, places.iter().map(share).collect()));
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<Vec<Matrix>> {
        let mut matrices = Vec::new();
        for (download, shares) in self.0 {
            let output = download.finish()?;
            let width = output.size2()?.1 as usize;
            let mut values = floats(&output)?;
            for Share { place, rows } in shares {
                let values = values.split_off(..rows * width).unwrap_or_default().to_vec();
                matrices.push((place, Matrix { width, values }));
            }
        }
        matrices.sort_by_key(|(place, _)| *place);
        Ok(matrices.into_iter().map(|(_, matrix)| matrix).collect())
    }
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
    let firsts = || states.f_index_select(0, &ends()?.f_sub(&counts)?);
    let vectors = modes.iter().map(|mode| {
        Ok(match mode {
            Pooling::Cls => firsts()?,
            Pooling::PatchMean => {
                sum(&states)?.f_sub(&firsts()?)?.f_div(&counts.f_sub_scalar(1)?.f_unsqueeze(1)?)?
            }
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

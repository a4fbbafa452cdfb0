//! An adapter's change to one layer, on the layer's device. Every PEFT variant comes to
//! `(base + x · aᵀ · b) * gain + offset`, before the base's own bias.

use std::collections::HashMap;

use berth_checkpoint::{Change, LowRank, Shape};
use tch::{Kind, Tensor};

use crate::{
    all_reduce::AllReduce,
    layer::Layer,
    options::{Result, TensorOptions},
};

/// How many outputs' weights DoRA's lengths are computed for at once.
const OUTPUTS_AT_ONCE: i64 = 4096;

pub struct LayerAdapter {
    pub outputs: i64,
    pub weight: Option<Tensor>,
    pub rows: Option<Rows>,
    /// Both have a row for each rank, and the second is already scaled.
    pub low_rank: Option<(Tensor, Tensor)>,
    gain: Option<Tensor>,
    offset: Option<Tensor>,
}

/// Rows of an embedding, or of a head, that an adapter replaces.
pub struct Rows {
    pub indices: Tensor,
    /// From a token to its row of `values`.
    pub by_id: HashMap<usize, usize>,
    pub values: Tensor,
}

impl LayerAdapter {
    /// `all_reduce` have the rest of each output's weights, if the layer is split by its inputs.
    pub fn load(
        change: &Change,
        layer: &Layer,
        options: TensorOptions,
        all_reduce: &AllReduce,
    ) -> Result<Self> {
        let exact = TensorOptions { kind: Kind::Float, ..options };
        let weight =
            change.weight.as_ref().map(|weight| options.upload_weight(weight, layer.shape));
        let weight = weight.transpose()?;
        let is_table = matches!(layer.shape, Shape::Embedding { .. });
        let outputs = weight
            .as_ref()
            .filter(|_| !is_table)
            .map_or(layer.shape.sides().1 as i64, |weight| weight.size()[0]);
        let mut offset = change.bias.as_ref().map(|bias| exact.upload(bias)).transpose()?;
        // A resized head gets none of the base's bias.
        if let (Some(offset), Some(usual)) = (&mut offset, &layer.bias)
            && offset.size() == usual.size()
        {
            _ = offset.f_sub_(usual)?;
        }

        let (mut low_rank, mut gain) = (None, None);
        if let Some(LowRank { a, b, scale, bias, magnitude }) = &change.low_rank {
            let (a, b) = (exact.upload(a)?, exact.upload(b)?.f_mul_scalar(*scale)?);
            if let Some(bias) = bias {
                let scaled = exact.upload(bias)?.f_mul_scalar(*scale)?;
                offset = Some(offset.iter().try_fold(scaled, |sum, offset| sum.f_add(offset))?);
            }
            if let Some(magnitude) = magnitude {
                let matrix = weight
                    .as_ref()
                    .map_or_else(|| layer.weight.dense(options), |own| Ok(own.shallow_clone()))?;
                // Outputs by inputs, for an embedding too.
                let matrix = if is_table { matrix.f_transpose(0, 1)? } else { matrix };
                let squares = all_reduce
                    .sum(Some(merged_lengths(&matrix, &a, &b)?.f_square()?), options.device)?;
                gain = Some(exact.upload(magnitude)?.f_div(&squares.f_sqrt()?)?);
            }
            let b = b.f_transpose(0, 1)?.f_contiguous()?;
            low_rank = Some((a.f_to_kind(options.kind)?, b.f_to_kind(options.kind)?));
        }
        let rows = change.rows.as_ref().map(|(ids, values)| -> Result<Rows> {
            let ids = || ids.iter().map(|&id| id as usize);
            let (indices, by_id) = (options.indices(ids())?, ids().zip(0..).collect());
            Ok(Rows { indices, by_id, values: options.upload(values)? })
        });
        Ok(Self { outputs, weight, rows: rows.transpose()?, low_rank, gain, offset })
    }

    /// `reduce` gives the rows' product with `aᵀ`.
    pub fn add_low_rank(
        &self,
        y: &mut Tensor,
        reduce: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        self.low_rank.as_ref().map_or(Ok(()), |(a, b)| Ok(y.f_addmm_(&reduce(a)?, b).map(drop)?))
    }

    pub fn is_low_rank_alone(&self) -> bool {
        self.gain.is_none() && self.offset.is_none()
    }

    pub fn finish(&self, y: &mut Tensor) -> Result<()> {
        self.gain.iter().try_for_each(|gain| y.f_mul_(gain).map(drop))?;
        Ok(self.offset.iter().try_for_each(|offset| y.f_add_(offset).map(drop))?)
    }

    pub fn is_finite(&self) -> Result<bool> {
        let pair = self.low_rank.iter().flat_map(|(a, b)| [a, b]);
        let rows = self.rows.iter().map(|rows| &rows.values);
        let all = pair.chain(rows).chain(&self.weight).chain(&self.gain).chain(&self.offset);
        // A sum is finite only if each of its terms is.
        let sums = all.map(|tensor| tensor.f_sum(Kind::Float)).collect::<Result<Vec<_>, _>>()?;
        Ok(sums.is_empty()
            || Tensor::f_stack(&sums, 0)?.f_sum(Kind::Float)?.f_double_value(&[])?.is_finite())
    }
}

/// The length of each row of `matrix + b · a`.
fn merged_lengths(matrix: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let pieces =
        matrix.f_split(OUTPUTS_AT_ONCE, 0)?.into_iter().zip(b.f_split(OUTPUTS_AT_ONCE, 0)?);
    let lengths = pieces.map(|(matrix, b)| {
        matrix.f_to_kind(Kind::Float)?.f_addmm(&b, a)?.f_norm_scalaropt_dim(2, [1], false)
    });
    Ok(Tensor::f_cat(&lengths.collect::<Result<Vec<_>, _>>()?, 0)?)
}

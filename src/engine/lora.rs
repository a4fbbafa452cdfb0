//! An adapter's change to one layer, on the layer's device. Every PEFT variant comes to
//! `(base + x · aᵀ · b) * gain + offset`, before the base's own bias.

use berth_checkpoint::{Change, LowRank, Shape};
use tch::{Kind, Tensor};

use crate::{
    all_reduce::AllReduce,
    matrix::Matrix,
    options::{Result, TensorOptions, kind_of},
    precision::Precision,
};

/// How many outputs' weights DoRA's lengths are computed for at once.
const OUTPUTS_AT_ONCE: i64 = 4096;

#[derive(Default)]
pub struct LayerAdapter {
    pub outputs: i64,
    pub weight: Option<Tensor>,
    pub rows: Option<Rows>,
    /// Both have a row for each rank, and the second is already scaled.
    pub low_rank: Option<(Tensor, Tensor)>,
    pub gain: Option<Tensor>,
    pub offset: Option<Tensor>,
}

/// Rows of an embedding, or of a head, that an adapter replaces.
pub struct Rows {
    pub indices: Tensor,
    pub values: Tensor,
}

impl LayerAdapter {
    /// `base` and `base_bias` are the layer's. The other shards have the rest of each output's
    /// weights, if the layer is split by its inputs.
    pub fn load(
        change: &Change,
        shape: Shape,
        base: &Matrix,
        base_bias: Option<&Tensor>,
        precision: Precision,
        options: TensorOptions,
        all_reduce: &AllReduce,
    ) -> Result<Self> {
        let exact = TensorOptions { kind: Kind::Float, ..options };
        let is_norm = matches!(shape, Shape::Norm { .. });
        let kind = if is_norm { options.kind } else { kind_of(precision.datatype) };
        let matrices = TensorOptions { kind, ..options };
        let weight = change.weight.as_ref().map(|weight| matrices.upload_weight(weight, shape));
        let weight = weight.transpose()?;
        let is_table = matches!(shape, Shape::Embedding { .. });
        let outputs = match &weight {
            Some(weight) if !is_table => weight.size()[0],
            _ => shape.outputs() as i64,
        };
        let mut offset = change.bias.as_ref().map(|bias| exact.upload(bias)).transpose()?;
        // A resized head gets none of the base's bias from its layer. If it brings none of its own,
        // as BART's cannot, it keeps the base's here, with zeros for new tokens.
        match (&mut offset, base_bias) {
            (Some(offset), Some(usual)) if offset.size() == usual.size() => {
                _ = offset.f_sub_(usual)?;
            }
            (None, Some(usual)) if usual.size() != [outputs] => {
                let more = outputs - usual.size()[0];
                offset = Some(usual.f_to_kind(Kind::Float)?.f_pad([0, more], "constant", 0.0)?);
            }
            _ => {}
        }

        let mut low_rank = None;
        let mut gain = None;
        if let Some(LowRank { a, b, scale, bias, magnitude }) = &change.low_rank {
            let a = exact.upload(a)?;
            let b = exact.upload(b)?.f_mul_scalar(*scale)?;
            if let Some(bias) = bias {
                let scaled = exact.upload(bias)?.f_mul_scalar(*scale)?;
                offset = Some(match offset {
                    Some(offset) => scaled.f_add(&offset)?,
                    None => scaled,
                });
            }
            if let Some(magnitude) = magnitude {
                let matrix = match &weight {
                    Some(weight) => weight.shallow_clone(),
                    None => base.dense(options)?,
                };
                // Outputs by inputs, for an embedding too.
                let matrix = if is_table { matrix.f_transpose(0, 1)? } else { matrix };
                let squares = merged_lengths(&matrix, &a, &b)?.f_square()?;
                let squares = all_reduce.sum(Some(squares), options.device)?;
                gain = Some(exact.upload(magnitude)?.f_div(&squares.f_sqrt()?)?);
            }
            let b = b.f_transpose(0, 1)?.f_contiguous()?;
            let kind = if is_table { options.kind } else { kind_of(precision.cache_type()) };
            low_rank = Some((a.f_to_kind(kind)?, b.f_to_kind(kind)?));
        }
        let rows = change.rows.as_ref().map(|(ids, values)| -> Result<Rows> {
            let indices = options.indices(ids.iter().map(|&id| id as usize))?;
            Ok(Rows { indices, values: matrices.upload(values)? })
        });
        Ok(Self { outputs, weight, rows: rows.transpose()?, low_rank, gain, offset })
    }

    pub fn is_low_rank_alone(&self) -> bool {
        self.gain.is_none() && self.offset.is_none()
    }

    pub fn finish(&self, y: &mut Tensor) -> Result<()> {
        if let Some(gain) = &self.gain {
            _ = y.f_mul_(gain)?;
        }
        if let Some(offset) = &self.offset {
            _ = y.f_add_(offset)?;
        }
        Ok(())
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

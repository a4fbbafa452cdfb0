//! An adapter's change to one layer, on the layer's device. Every PEFT variant comes to
//! `(base + x · aᵀ · b) * gain + offset`, before the base's own bias.

use std::{collections::HashMap, ops::Range};

use tch::{Kind, Tensor};

use super::layer::{Layer, Place, Result};
use crate::checkpoint::{
    Shape,
    adapter::{Change, LowRank},
};

/// Up to this many rows, a plain loop beats the cost of calling libtorch.
const FEW_ROWS: usize = 4;
/// How many outputs' weights DoRA's lengths are computed for at once.
const OUTPUTS_AT_ONCE: i64 = 4096;

/// The rows of a batch that belong to one adapter.
pub struct Segment<'a> {
    pub rows: Range<usize>,
    /// By module.
    pub changes: &'a [Option<Applied>],
}

impl Segment<'_> {
    pub fn rows_of(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.f_narrow(0, self.rows.start as i64, self.rows.len() as i64)
    }
}

pub struct Applied {
    pub outputs: i64,
    pub weight: Option<Tensor>,
    pub rows: Option<Rows>,
    /// Both have a row for each rank, and the second is already scaled.
    low_rank: Option<(Tensor, Tensor)>,
    gain: Option<Tensor>,
    pub offset: Option<Tensor>,
}

/// Rows of an embedding, or of a head, that an adapter replaces.
pub struct Rows {
    pub indices: Tensor,
    /// From a token to its row of `values`.
    pub by_id: HashMap<usize, usize>,
    pub values: Tensor,
}

impl Applied {
    pub fn load(change: &Change, layer: &Layer, place: Place) -> Result<Self> {
        let exact = Place { kind: Kind::Float, ..place };
        let weight = change.weight.as_ref().map(|weight| place.upload_weight(weight, layer.shape));
        let weight = weight.transpose()?;
        // Outputs by inputs, for an embedding too.
        let matrix = weight.as_ref().unwrap_or(&layer.weight);
        let is_table = matches!(layer.shape, Shape::Embedding { .. });
        let matrix = if is_table { matrix.f_transpose(0, 1)? } else { matrix.shallow_clone() };
        let mut offset = change.bias.as_ref().map(|bias| exact.upload(bias)).transpose()?;
        if let (Some(offset), Some(usual)) = (&mut offset, &layer.bias) {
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
                gain = Some(exact.upload(magnitude)?.f_div(&merged_lengths(&matrix, &a, &b)?)?);
            }
            let b = b.f_transpose(0, 1)?.f_contiguous()?;
            low_rank = Some((a.f_to_kind(place.kind)?, b.f_to_kind(place.kind)?));
        }
        let rows = change.rows.as_ref().map(|(ids, values)| -> Result<Rows> {
            let ids = || ids.iter().map(|&id| id as usize);
            let (indices, by_id) = (place.indices(ids())?, ids().zip(0..).collect());
            Ok(Rows { indices, by_id, values: place.upload(values)? })
        });
        Ok(Self {
            outputs: matrix.size()[0],
            weight,
            rows: rows.transpose()?,
            low_rank,
            gain,
            offset,
        })
    }

    /// `reduce` gives the rows' product with `aᵀ`.
    pub fn finish(
        &self,
        y: &mut Tensor,
        reduce: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        if let Some((a, b)) = &self.low_rank {
            _ = y.f_addmm_(&reduce(a)?, b)?;
        }
        self.gain.iter().try_for_each(|gain| y.f_mul_(gain).map(drop))?;
        self.offset.iter().try_for_each(|offset| y.f_add_(offset).map(drop))
    }

    /// The whole change, if it is plain LoRA on a few rows. Sixteen adapters that each decode a
    /// token would otherwise spend more time entering libtorch than in it.
    pub fn add_to_few_rows(&self, x: &Tensor, y: &mut Tensor, segment: &Segment<'_>) -> bool {
        let Self {
            low_rank: Some((a, b)), weight: None, rows: None, gain: None, offset: None, ..
        } = self
        else {
            return false;
        };
        if segment.rows.len() > FEW_ROWS {
            return false;
        }
        let (Some(a), Some(b), Some(x), Some(y)) =
            (Floats::of(a), Floats::of(b), Floats::of(x), Floats::of(y))
        else {
            return false;
        };
        // SAFETY: each covers its own live tensor. `y` is a product that was just made, so it
        // overlaps none of the others, and it is borrowed mutably.
        let (a_rows, b_rows, xs, ys) = unsafe { (&*a.all, &*b.all, &*x.all, &mut *y.all) };
        for row in segment.rows.clone() {
            let (x, y) = (&xs[row * x.width..][..x.width], &mut ys[row * y.width..][..y.width]);
            for (a, b) in a_rows.chunks_exact(a.width).zip(b_rows.chunks_exact(b.width)) {
                let share = dot(x, a);
                y.iter_mut().zip(b).for_each(|(y, b)| *y += share * b);
            }
        }
        true
    }
}

/// The memory of a contiguous FP32 matrix on the CPU.
struct Floats {
    all: *mut [f32],
    width: usize,
}

impl Floats {
    fn of(tensor: &Tensor) -> Option<Self> {
        let is_plain = tensor.kind() == Kind::Float && tensor.device() == tch::Device::Cpu;
        let (rows, width) = tensor.size2().ok().filter(|_| is_plain && tensor.is_contiguous())?;
        let all =
            std::ptr::slice_from_raw_parts_mut(tensor.data_ptr().cast(), (rows * width) as usize);
        (!all.is_empty()).then_some(Self { all, width: width as usize })
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Separate sums, which the compiler can keep in vector registers.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// The length of each row of `matrix + b · a`.
fn merged_lengths(matrix: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let pieces =
        matrix.f_split(OUTPUTS_AT_ONCE, 0)?.into_iter().zip(b.f_split(OUTPUTS_AT_ONCE, 0)?);
    let lengths = pieces.map(|(matrix, b)| {
        matrix.f_to_kind(Kind::Float)?.f_addmm(&b, a)?.f_norm_scalaropt_dim(2, [1], false)
    });
    Tensor::f_cat(&lengths.collect::<Result<Vec<_>>>()?, 0)
}

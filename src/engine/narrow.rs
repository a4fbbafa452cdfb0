//! libtorch's own products for weights in 4 bits and in FP8, which need no expansion. Both take rows
//! in BF16. Which cards and shapes have them is found by trying.

use berth_checkpoint::Code;
use tch::{Kind, Tensor};

use crate::{
    coded::CodedMatrix,
    options::{Result, TensorOptions},
};

/// How many inputs may share a scale in the product of 4 bits.
const GROUPS: [usize; 4] = [256, 128, 64, 32];
/// How many tiles of 16 inputs its packing may put together.
const TILES: [i64; 3] = [8, 4, 2];
const LARGEST_FP8: f64 = 448.0;
/// Rounding rows to FP8 costs about a third of this, and a wrong layout many times as much.
const MOST_ERROR: f64 = 0.1;
const ROWS_AT_ONCE: i64 = 1024;

pub enum NarrowMatrix {
    Int4 {
        packed: Tensor,
        /// By group and output: the step, and what the level 8 stands for.
        scales: Tensor,
        group: i64,
        /// For each column, its input.
        order: Option<Tensor>,
        inputs: i64,
    },
    /// Rows are rounded to FP8 too, each with its own scale.
    Fp8 { levels: Tensor, scales: Tensor },
}

// SAFETY: only its lane's thread uses it, and nothing writes to it.
unsafe impl Sync for NarrowMatrix {}

impl NarrowMatrix {
    /// `None` unless there is such a product here, and it agrees with the expansion.
    pub fn of(coded: &CodedMatrix, options: TensorOptions) -> Option<Self> {
        let narrow = match coded.coding.code {
            _ if options.kind != Kind::BFloat16 => return None,
            Code::Bits4 => Self::int4(coded),
            Code::Fp8 => Self::fp8(coded),
            _ => return None,
        };
        narrow
            .ok()?
            .filter(|narrow| narrow.error(coded, options).is_ok_and(|error| error < MOST_ERROR))
    }

    fn int4(coded: &CodedMatrix) -> Result<Option<Self>> {
        let (rows, bytes) = coded.levels.size2()?;
        let inputs = 2 * bytes;
        let shared = coded.coding.fine.map_or(coded.coding.span, |_| Code::Bits4.group());
        let fits =
            |group: &usize| shared.is_multiple_of(*group) && coded.inputs.is_multiple_of(*group);
        let group = GROUPS.into_iter().find(fits).filter(|_| inputs == coded.inputs as i64);
        let tiles = TILES.into_iter().find(|tiles| inputs % (16 * tiles) == 0);
        let (Some(group), Some(tiles), 0) = (group, tiles, rows % 16) else { return Ok(None) };

        let first = coded.levels.f_bitwise_and(15)?;
        let second = coded.levels.f_bitwise_right_shift_tensor_scalar(4)?;
        let packed = if coded.levels.device().is_cuda() {
            let bytes = first.f_mul_scalar(16)?.f_add(&second)?;
            bytes.f_internal_convert_weight_to_int4pack(tiles)?
        } else {
            let levels = Tensor::f_stack(&[first, second], 2)?.f_flatten(1, 2)?;
            levels.f_to_kind(Kind::Int)?.f_internal_convert_weight_to_int4pack_for_cpu(tiles)?
        };
        let stride = (group / Code::Bits4.group()) as i64;
        let scales = coded.scales(&|all| Ok(all.shallow_clone()))?.f_slice(1, 0, None, stride)?;
        let step = scales.f_select(2, 0)?;
        let middle = step.f_mul_scalar(8)?.f_add(&scales.f_select(2, 1)?)?;
        let scales = Tensor::f_stack(&[step, middle], 2)?.f_transpose(0, 1)?;
        let order = coded.columns.as_ref().map(|columns| columns.f_argsort(0, false));
        Ok(Some(Self::Int4 {
            packed,
            scales: scales.f_to_kind(Kind::BFloat16)?.f_contiguous()?,
            group: group as i64,
            order: order.transpose()?,
            inputs,
        }))
    }

    /// For one scale to each output.
    fn fp8(coded: &CodedMatrix) -> Result<Option<Self>> {
        let is_plain = coded.columns.is_none() && coded.levels.size2()?.1 == coded.inputs as i64;
        if !is_plain || coded.coding.span < coded.inputs {
            return Ok(None);
        }
        let scales = coded.scales(&|all| Ok(all.shallow_clone()))?.f_select(1, 0)?;
        Ok(Some(Self::Fp8 {
            levels: coded.levels.f_view_dtype(Kind::Float8e4m3fn)?,
            scales: scales.f_select(1, 0)?.f_contiguous()?.f_unsqueeze(0)?,
        }))
    }

    /// Relative to the product with the expansion.
    fn error(&self, coded: &CodedMatrix, options: TensorOptions) -> Result<f64> {
        let wave = Vec::from_iter((0..3 * coded.inputs).map(|at| (at as f32).sin()));
        let x = options.send(&wave)?.f_view([3, -1])?.f_to_kind(options.kind)?;
        let wanted =
            x.f_linear(&coded.expand(options)?, None::<&Tensor>)?.f_to_kind(Kind::Float)?;
        let error = wanted.f_sub(&self.multiply(&x)?)?.f_norm()?.f_div(&wanted.f_norm()?)?;
        Ok(error.f_double_value(&[])?)
    }

    pub fn multiply(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Int4 { packed, scales, group, order, .. } => {
                let x = order
                    .as_ref()
                    .map_or_else(|| x.f_contiguous(), |order| x.f_index_select(1, order))?;
                if x.device().is_cuda() {
                    x.f_internal_weight_int4pack_mm(packed, *group, scales)?
                } else {
                    x.f_internal_weight_int4pack_mm_for_cpu(packed, *group, scales)?
                }
            }
            Self::Fp8 { levels, scales } => {
                let largest = x.f_abs()?.f_amax([1], true)?.f_to_kind(Kind::Float)?;
                let own = largest.f_clamp_min(1e-12)?.f_div_scalar(LARGEST_FP8)?;
                let x = x.f_div(&own)?.f_to_kind(Kind::Float8e4m3fn)?;
                let none = None::<&Tensor>;
                let weights = levels.f_transpose(0, 1)?;
                x.f_internal_scaled_mm(&weights, &own, scales, none, none, Kind::BFloat16, false)?
            }
        })
    }

    pub fn expand(&self, options: TensorOptions) -> Result<Tensor> {
        match *self {
            Self::Fp8 { ref levels, ref scales } => {
                let floats = levels.f_to_kind(Kind::Float)?.f_mul(&scales.f_transpose(0, 1)?)?;
                Ok(floats.f_to_kind(options.kind)?)
            }
            // libtorch cannot unpack them, so each input meets them by itself.
            Self::Int4 { inputs, .. } => {
                let all = options.indices(0..inputs as usize)?;
                let columns = all.f_split(ROWS_AT_ONCE, 0)?.into_iter().map(|some| {
                    self.multiply(&some.f_unsqueeze(1)?.f_eq_tensor(&all)?.f_to_kind(options.kind)?)
                });
                Ok(Tensor::f_cat(&columns.collect::<Result<Vec<_>>>()?, 0)?.f_transpose(0, 1)?)
            }
        }
    }
}

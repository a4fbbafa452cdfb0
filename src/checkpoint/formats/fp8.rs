//! E4M3 floats, with a scale for the whole matrix, for each output, or for each block.

use berth_core::{
    error::Result,
    tensor::{Datatype, HostTensor},
};

use super::{
    coded::{Code, Coded},
    dense::Dense,
    format::{Format, Source, require, variant},
};
use crate::json_file::JsonFile;

pub const FORMAT: Format = Format { method: "fp8", check, take };
pub const FBGEMM_FORMAT: Format = Format { method: "fbgemm_fp8", ..FORMAT };

/// All three multiply.
const SCALES: [&str; 3] = ["weight_scale_inv", "scale_inv", "weight_scale"];

fn check(settings: &JsonFile) -> Result<()> {
    require(settings, "fmt", &["e4m3"])?;
    require(settings, "expert_dtype", &["fp8"])
}

fn take(source: &mut Source<'_>) -> Result<Option<Coded>> {
    if source.get("weight").is_none_or(|weight| weight.datatype() != Datatype::Uint8) {
        return Ok(None);
    }
    let block = source.settings.or("weight_block_size", [128, 128])?;
    take_with(source, &[block]).map(Some)
}

/// Scales, each for a block of so many outputs and inputs.
pub struct Scales {
    pub values: Dense,
    pub block: [usize; 2],
}

impl Scales {
    /// The block is the whole matrix, a row, or the first of `blocks` that fits the tensor.
    pub fn take(source: &mut Source<'_>, ending: &str, blocks: &[[usize; 2]]) -> Result<Self> {
        let shape @ [outputs, inputs] = source.shape();
        let counts =
            |block: [usize; 2]| [0, 1].map(|axis| shape[axis].div_ceil(block[axis].max(1)));
        let saved = source.get(ending).map_or(&[][..], HostTensor::shape);
        let block = match *saved {
            [] | [1] | [1, 1] => shape,
            [rows] | [rows, 1] if rows == outputs => [1, inputs],
            _ => {
                let fitting = blocks.iter().find(|&&block| counts(block) == saved);
                fitting
                    .or(blocks.first())
                    .map_or([1, inputs], |block| block.map(|size| size.max(1)))
            }
        };
        Ok(Self { values: source.take_floats(ending, counts(block))?, block })
    }

    pub fn at(&self, output: usize, span: usize) -> f32 {
        self.values.at(output / self.block[0], span)
    }
}

pub fn take_with(source: &mut Source<'_>, blocks: &[[usize; 2]]) -> Result<Coded> {
    let shape @ [_, inputs] = source.shape();
    if source.module.shape.is_transposed() {
        return Err(variant(source.settings, format_args!("FP8 for {}", source.module.path)));
    }
    let levels = source.take_whole("weight", Datatype::Uint8, &shape)?;
    let ending = SCALES.into_iter().find(|ending| source.get(ending).is_some());
    let scales = Scales::take(source, ending.unwrap_or(SCALES[2]), blocks)?;
    Ok(Coded::new(source.coding(Code::Fp8, scales.block[1])?, inputs, move |output, row| {
        row.levels.copy_from_slice(&levels.data()[output * inputs..][..inputs]);
        // The engine would read a NaN as the next number, so the row's scales pass it on.
        let is_spoilt = row.levels.iter().fold(false, |any, level| any | (level & 0x7f == 0x7f));
        for (index, span) in row.spans.iter_mut().enumerate() {
            span[0] = if is_spoilt { f32::NAN } else { scales.at(output, index) };
        }
    }))
}

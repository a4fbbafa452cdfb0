//! bitsandbytes' NF4. Each block of the flattened matrix has its largest magnitude for a scale, and
//! with double quantisation those are bytes with scales of their own.

use berth_core::{error::Result, tensor::Datatype};
use serde::Deserialize;

use super::{
    coded::{Code, Coded, Coding, RUN, unpack},
    format::{Format, Source, require, variant},
};
use crate::json_file::JsonFile;

pub const FORMAT: Format = Format { method: "bitsandbytes", check, take };

const STATE: &str = "weight.quant_state.bitsandbytes__nf4";

#[derive(Deserialize)]
struct State {
    blocksize: usize,
    shape: [usize; 2],
    nested_blocksize: Option<usize>,
    #[serde(default)]
    nested_offset: f32,
}

fn check(settings: &JsonFile) -> Result<()> {
    require(settings, "load_in_8bit", &["false"])?;
    require(
        &settings.with_defaults(serde_json::json!({"bnb_4bit_quant_type": "fp4"})),
        "bnb_4bit_quant_type",
        &["nf4"],
    )
}

/// A block may go on in the next row, so a span is what divides both.
pub fn coding(block: usize, inputs: usize) -> Option<Coding> {
    let span = 1 << (block | inputs).trailing_zeros();
    (block > 0 && span >= RUN).then_some(Coding { code: Code::Nf4, span, fine: None })
}

fn take(source: &mut Source<'_>) -> Result<Option<Coded>> {
    let Ok(state) = source.take(STATE) else { return Ok(None) };
    let name = source.name(STATE);
    let State { blocksize, shape, nested_blocksize, nested_offset } =
        serde_json::from_slice(state.data())
            .map_err(|error| source.tensors.mismatch(format_args!("{name}: {error}")))?;
    let wanted @ [outputs, inputs] = source.shape();
    let levels = source.take("weight")?;
    if shape != wanted || levels.data().len() != (outputs * inputs).div_ceil(2) {
        let name = source.name("weight");
        return Err(source
            .tensors
            .mismatch(format_args!("{name} is {shape:?}, expected {wanted:?}")));
    }
    let coding = coding(blocksize, inputs).ok_or_else(|| {
        variant(source.settings, format_args!("NF4 in blocks of {blocksize}, for {inputs} inputs,"))
    })?;
    // It is always the same table.
    source.take("weight.quant_map")?;
    let blocks = (outputs * inputs).div_ceil(blocksize);
    let scale: Box<dyn Fn(usize) -> f32 + Send + Sync> = match nested_blocksize {
        Some(nested @ 1..) => {
            let bytes = source.take_whole("weight.absmax", Datatype::Uint8, &[blocks])?;
            let table = source.take_floats("weight.nested_quant_map", [1, 256])?;
            let scales =
                source.take_floats("weight.nested_absmax", [1, blocks.div_ceil(nested)])?;
            Box::new(move |block| {
                table.at(0, bytes.data()[block].into()) * scales.at(0, block / nested)
                    + nested_offset
            })
        }
        _ => {
            let scales = source.take_floats("weight.absmax", [1, blocks])?;
            Box::new(move |block| scales.at(0, block))
        }
    };
    Ok(Some(Coded::new(coding, inputs, move |output, row| {
        // The first of two is in a byte's high half.
        for (index, level) in (output * inputs..).zip(&mut row.levels) {
            *level = unpack(levels.data(), index ^ 1, 4);
        }
        for (index, span) in row.spans.iter_mut().enumerate() {
            span[0] = scale((output * inputs + index * coding.span) / blocksize);
        }
    })))
}

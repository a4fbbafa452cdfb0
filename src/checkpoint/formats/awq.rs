//! AWQ, in its GEMM version. A word has one input's levels for eight outputs, the even ones first.

use berth_core::{error::Result, tensor::Datatype};

use super::{
    coded::{Code, Coded, unpack},
    format::{Format, Source, require},
};
use crate::json_file::JsonFile;

pub const FORMAT: Format = Format { method: "awq", check, take };

fn check(settings: &JsonFile) -> Result<()> {
    require(settings, "bits", &["4"])?;
    require(settings, "version", &["gemm"])?;
    require(settings, "format", &["gemm"])?;
    require(settings, "zero_point", &["true"])
}

fn take(source: &mut Source<'_>) -> Result<Option<Coded>> {
    if source.get("qweight").is_none() {
        return Ok(None);
    }
    let [outputs, inputs] = source.shape();
    let group = source.group_size()?;
    let coding = source.coding(Code::Bits4, group)?;
    let groups = inputs.div_ceil(group);
    let words = outputs.div_ceil(8);
    let levels = source.take_whole("qweight", Datatype::Int32, &[inputs, words])?;
    let zeros = source.take_whole("qzeros", Datatype::Int32, &[groups, words])?;
    let scales = source.take_floats("scales", [groups, outputs])?;
    Ok(Some(Coded::new(coding, inputs, move |output, row| {
        let place = |line: usize| (line * words + output / 8) * 8 + output % 2 * 4 + output % 8 / 2;
        for (input, level) in row.levels.iter_mut().enumerate() {
            *level = unpack(levels.data(), place(input), 4);
        }
        for (group, span) in row.spans.iter_mut().enumerate() {
            let step = scales.at(group, output);
            *span = [step, -step * f32::from(unpack(zeros.data(), place(group), 4))];
        }
    })))
}

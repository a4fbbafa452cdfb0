//! compressed-tensors, which llm-compressor writes: FP8, and whole numbers of 8 bits or 4.

use berth_core::{
    error::Result,
    tensor::{Datatype, HostTensor},
};
use serde::Deserialize;

use super::{
    coded::{Code, Coded, unpack},
    format::{Format, Source, require, variant},
    fp8::{self, Scales},
};
use crate::json_file::JsonFile;

pub const FORMAT: Format = Format { method: "compressed-tensors", check, take };

const PACKINGS: &[&str] = &[
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "naive-quantized",
    "pack-quantized",
];

/// How one group of layers keeps its weights.
#[derive(Deserialize)]
struct Scheme {
    num_bits: usize,
    #[serde(rename = "type")]
    kind: String,
    group_size: Option<i64>,
    block_structure: Option<[usize; 2]>,
}

fn check(settings: &JsonFile) -> Result<()> {
    require(settings, "format", PACKINGS)?;
    require(settings, "quantization_status", &["compressed", "frozen"])?;
    if settings.section(&["sparsity_config"])?.or("format", "dense".to_owned())? != "dense" {
        return Err(variant(settings, "sparsity_config"));
    }
    if settings.is_set("transform_config") {
        return Err(variant(settings, "transform_config"));
    }
    for Scheme { num_bits, kind, .. } in schemes(settings)? {
        if !matches!((&kind[..], num_bits), ("int", 4 | 8) | ("float", 8)) {
            return Err(variant(settings, format_args!("{kind} in {num_bits} bits")));
        }
    }
    Ok(())
}

fn schemes(settings: &JsonFile) -> Result<Vec<Scheme>> {
    let groups = settings.section(&["config_groups"])?;
    let mut schemes = Vec::new();
    for name in groups.fields.keys() {
        let group = groups.section(&[name])?;
        require(&group, "format", PACKINGS)?;
        schemes.extend(group.get("weights")?);
    }
    Ok(schemes)
}

/// A module's tensors show which of the schemes it has.
fn take(source: &mut Source<'_>) -> Result<Option<Coded>> {
    let schemes = schemes(source.settings)?;
    let block = |scheme: &Scheme| {
        scheme.block_structure.or_else(|| Some([1, scheme.group_size?.try_into().ok()?]))
    };
    let blocks = Vec::from_iter(schemes.iter().filter_map(block));
    match source.get("weight").map(HostTensor::datatype) {
        Some(Datatype::Uint8) => fp8::take_with(source, &blocks).map(Some),
        Some(Datatype::Int8) => take_whole(source, None, &blocks).map(Some),
        _ => {
            let Some(packed) = source.get("weight_packed") else { return Ok(None) };
            let fits = |bits: &usize| {
                packed.shape().last() == Some(&(source.shape()[1] * bits).div_ceil(32))
            };
            let bits = schemes.iter().map(|scheme| scheme.num_bits).find(fits).unwrap_or(4);
            take_whole(source, Some(bits), &blocks).map(Some)
        }
    }
}

/// Numbers that are `packed` in so many bits are raised by half their range, and others are signed.
fn take_whole(
    source: &mut Source<'_>,
    packed: Option<usize>,
    blocks: &[[usize; 2]],
) -> Result<Coded> {
    let shape @ [outputs, inputs] = source.shape();
    if source.module.shape.is_transposed() {
        return Err(variant(source.settings, format_args!("quantising {}", source.module.path)));
    }
    let bits = packed.unwrap_or(8);
    let words = |count: usize| (count * bits).div_ceil(32);
    let scales = Scales::take(source, "weight_scale", blocks)?;
    let [height, group] = scales.block;
    let coding = source.coding(if bits == 4 { Code::Bits4 } else { Code::Bits8 }, group)?;
    let groups = inputs.div_ceil(group);
    let levels = match packed {
        Some(_) => {
            source.take_whole("weight_packed", Datatype::Int32, &[outputs, words(inputs)])?
        }
        None => source.take_whole("weight", Datatype::Int8, &shape)?,
    };
    _ = source.take("weight_shape");
    let zeros = match source.get("weight_zero_point").map(HostTensor::datatype) {
        None => None,
        Some(Datatype::Int32) => Some(source.take_whole(
            "weight_zero_point",
            Datatype::Int32,
            &[words(outputs), groups],
        )?),
        Some(_) => Some(source.take_whole(
            "weight_zero_point",
            Datatype::Int8,
            scales.values.tensor.shape(),
        )?),
    };
    let middle = 1_u8 << (bits - 1);
    let coded = Coded::new(coding, inputs, move |output, row| {
        let own = levels.row(output);
        for (input, level) in row.levels.iter_mut().enumerate() {
            *level = unpack(own.data(), input, bits) ^ if packed.is_some() { 0 } else { middle };
        }
        for (group, span) in row.spans.iter_mut().enumerate() {
            let zero = match &zeros {
                None => middle,
                Some(zeros) if zeros.datatype() == Datatype::Int8 => {
                    zeros.data()[output / height * groups + group].wrapping_add(middle)
                }
                Some(zeros) => {
                    let word = output * bits / 32 * groups + group;
                    unpack(&zeros.data()[4 * word..], output % (32 / bits), bits)
                }
            };
            let step = scales.at(output, group);
            *span = [step, -step * f32::from(zero)];
        }
    });
    Ok(coded.sorted(source.take_order("weight_g_idx", group)?))
}

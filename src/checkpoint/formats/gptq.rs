//! GPTQ. A word has one output's levels for neighbouring inputs. With activation order, a group's
//! inputs lie anywhere in the row.

use berth_core::{error::Result, tensor::Datatype};

use super::{
    coded::{Code, Coded, unpack},
    format::{Format, Source, require},
};
use crate::json_file::JsonFile;

pub const FORMAT: Format = Format { method: "gptq", check, take };

const VERSIONS: &[&str] = &["gptq", "gptq_v2"];

fn check(settings: &JsonFile) -> Result<()> {
    settings.required::<usize>("bits")?;
    require(settings, "bits", &["4", "8"])?;
    require(settings, "checkpoint_format", VERSIONS)?;
    require(settings, "format", VERSIONS)?;
    require(settings, "is_marlin_format", &["false"])?;
    require(settings, "pack_dtype", &["int32"])?;
    require(settings, "rotation", &[])
}

fn take(source: &mut Source<'_>) -> Result<Option<Coded>> {
    if source.get("qweight").is_none() {
        return Ok(None);
    }
    let [outputs, inputs] = source.shape();
    let bits: usize = source.settings.required("bits")?;
    let group = source.group_size()?;
    let coding = source.coding(if bits == 4 { Code::Bits4 } else { Code::Bits8 }, group)?;
    let groups = inputs.div_ceil(group);
    let in_a_word = 32 / bits;
    let zero_words = outputs.div_ceil(in_a_word);
    let levels =
        source.take_whole("qweight", Datatype::Int32, &[inputs.div_ceil(in_a_word), outputs])?;
    let zeros = source.take_whole("qzeros", Datatype::Int32, &[groups, zero_words])?;
    let scales = source.take_floats("scales", [groups, outputs])?;
    // The first version saves each zero less one.
    let version =
        source.settings.get::<String>("checkpoint_format")?.or(source.settings.get("format")?);
    let lacking =
        usize::from(version.is_none_or(|version| !version.eq_ignore_ascii_case("gptq_v2")));
    let coded = Coded::new(coding, inputs, move |output, row| {
        for (word, own) in row.levels.chunks_mut(in_a_word).enumerate() {
            let word = &levels.data()[4 * (word * outputs + output)..];
            for (index, level) in own.iter_mut().enumerate() {
                *level = unpack(word, index, bits);
            }
        }
        for (group, span) in row.spans.iter_mut().enumerate() {
            let zero = unpack(&zeros.data()[4 * group * zero_words..], output, bits);
            let step = scales.at(group, output);
            *span = [step, -step * ((usize::from(zero) + lacking) % (1 << bits)) as f32];
        }
    });
    Ok(Some(coded.sorted(source.take_order("g_idx", group)?)))
}

//! Marian: BART with waves for its positions, and no norm on its embeddings.

use berth_core::{error::Result, tensor::HostTensor};

use super::{bart, family::Family, sizes::Sizes};
use crate::{
    json_file::JsonFile,
    spec::ModelSpec,
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "marian",
    class: "MarianMTModel",
    tokenizer: Style::Usually(Class::Marian),
    describe,
};

/// The table is computed before any weight can show that its sizes are wrong.
const MAX_TABLE: usize = 1 << 26;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_other("share_encoder_decoder_embeddings", true)?;
    bart::text_to_text(config, |half, modules| {
        let Sizes { hidden, positions, .. } = half.model.sizes;
        if positions * hidden > MAX_TABLE {
            return Err(
                config.refuse(format_args!("max_position_embeddings cannot be {positions}"))
            );
        }
        let name = format!("{}.embed_positions.weight", half.name);
        modules.computed.push((name, waves(positions, hidden)?));
        Ok(half.stack(modules, 0))
    })
}

/// A row has its sines, and then its cosines.
fn waves(positions: usize, width: usize) -> Result<HostTensor> {
    let mut values = Vec::with_capacity(positions * width);
    for position in 0..positions {
        let angle = |pair: usize| position as f64 / 1e4_f64.powf((2 * pair) as f64 / width as f64);
        values.extend((0..width.div_ceil(2)).map(|pair| angle(pair).sin() as f32));
        values.extend((0..width / 2).map(|pair| angle(pair).cos() as f32));
    }
    HostTensor::from_floats(vec![positions, width], &values)
}

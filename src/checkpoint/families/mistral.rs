//! Llama with one sliding window for all its layers.

use berth_core::error::Result;

use super::{
    family::Family,
    llama::Llama,
    sizes::{is_sliding, sliding_window},
};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = Llama::read(config)?;
    let window = sliding_window(config)?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
        if is_sliding(config, index)? == Some(false) && window != Window::CAUSAL {
            return Err(
                config.lack("layer_types: full_attention is not implemented for this architecture")
            );
        }
        let attention = AttentionSpec { window, ..model.attention(layer) };
        Ok(model.dense_block(layer, attention))
    })
}

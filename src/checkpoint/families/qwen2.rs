//! Llama with biases on the queries, keys and values, and a window in its later layers if it asks.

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
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    tokenizer: Style::Always(Class::Qwen),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = Llama { qkv_bias: true, ..Llama::read(config)? };
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
        let attention = AttentionSpec { window: window(config, index)?, ..model.attention(layer) };
        Ok(model.dense_block(layer, attention))
    })
}

pub fn window(config: &JsonFile, layer: usize) -> Result<Window> {
    let is_sliding = is_sliding(config, layer)?;
    if config.or("use_sliding_window", false)?
        && is_sliding.unwrap_or(layer >= config.or("max_window_layers", 28)?)
    {
        return sliding_window(config);
    }
    Ok(Window::CAUSAL)
}

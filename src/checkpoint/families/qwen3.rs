//! Llama with a norm on each head of queries and of keys, and Qwen2's windows.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama, qwen2};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::ModelSpec,
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    tokenizer: Style::Usually(Class::Qwen),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({"head_dim": 128}));
    let has_bias = config.or("attention_bias", false)?;
    let model = Llama { qkv_bias: has_bias, output_bias: has_bias, ..Llama::read(config)? };
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
        let mut block = model.block(layer);
        block.attention.qk_norms = Some(model.qk_norms(layer));
        block.attention.window = qwen2::window(config, index)?;
        Ok(block)
    })
}

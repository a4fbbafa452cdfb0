//! Llama with a norm on each head of queries and of keys, and Qwen2's windows.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama, qwen2};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec},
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
    let model = Llama::with_attention_bias(config)?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
        let attention = AttentionSpec {
            norms: model.qk_norms(layer),
            window: qwen2::window(config, index)?,
            ..model.attention(layer)
        };
        Ok(model.dense_block(layer, attention))
    })
}

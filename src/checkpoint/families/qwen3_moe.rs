//! Qwen3 with experts, in all of its blocks or in some.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama, mixture::Mixture, sizes::sliding_window};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec, Routing, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    tokenizer: Style::Usually(Class::Qwen),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({"num_key_value_heads": 4}));
    let model = Llama::with_attention_bias(config)?;
    let mixture = Mixture::read(config, "num_experts_per_tok", "moe_intermediate_size")?;
    let is_sliding = config.or("use_sliding_window", false)?;
    let window = if is_sliding { sliding_window(config)? } else { Window::CAUSAL };
    let dense_layers: Vec<usize> = config.or("mlp_only_layers", Vec::new())?;
    let period = config.size_or("decoder_sparse_step", 1)?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
        let attention =
            AttentionSpec { norms: model.qk_norms(layer), window, ..model.attention(layer) };
        if dense_layers.contains(&index) || !(index + 1).is_multiple_of(period) {
            return Ok(model.dense_block(layer, attention));
        }
        let mut experts = mixture.spec(&model, layer, "mlp.gate", "mlp.experts");
        if !config.or("norm_topk_prob", false)? {
            experts.routing = Routing::SoftmaxOfAll;
        }
        Ok(model.block(layer, attention, experts))
    })
}

//! Mistral with experts.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama, mixture::Mixture};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "mixtral",
    class: "MixtralForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config
        .with_defaults(json!({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}));
    let model = Llama::read(config)?;
    let mixture = Mixture::read(config, "num_experts_per_tok", "intermediate_size")?;
    let window = Window::sliding(config.get("sliding_window")?);
    let mut spec = model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, _| {
        let attention = AttentionSpec { window, ..model.attention(layer) };
        let experts = mixture.spec(&model, layer, "mlp.gate", "mlp.experts");
        Ok(model.block(layer, attention, experts))
    })?;
    spec.modules.aliases = &[
        (".block_sparse_moe.", ".mlp."),
        (".w1", ".gate_proj"),
        (".w2", ".down_proj"),
        (".w3", ".up_proj"),
    ];
    Ok(spec)
}

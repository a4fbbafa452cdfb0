//! Ministral 3: Mistral whose queries grow once a text is longer than those that it was trained on.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec, QueryGrowth, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "ministral3",
    class: "Ministral3ForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({
        "head_dim": 128,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
        },
    }));
    let model = Llama::read(config)?;
    let scaling = Rope::parameters(config)?;
    let growth = Some(QueryGrowth {
        rate: scaling.required("llama_4_scaling_beta")?,
        period: scaling.size("original_max_position_embeddings")?,
    });
    let window = Window::sliding(config.get("sliding_window")?);
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, _| {
        let attention = AttentionSpec { growth, window, ..model.attention(layer) };
        Ok(model.dense_block(layer, attention))
    })
}

//! gpt-oss: sinks in its attention, a window in every second layer, and experts with biases.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    llama::Llama,
    mixture::{self, Mixture},
    sizes::is_sliding_or,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Interleaving, Scope},
    rope::Rope,
    spec::{AttentionSpec, Clamp, ExpertsSpec, MlpSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    class: "GptOssForCausalLM",
    tokenizer: Style::Usually(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({
        "head_dim": 64,
        "num_key_value_heads": 8,
        "attention_bias": true,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
        },
    }));
    let model = Llama::with_attention_bias(config)?;
    let size = config.nullable("sliding_window", Some(128))?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
        let is_sliding = is_sliding_or(config, index, 2)?;
        let attention = AttentionSpec {
            sinks: Some(layer.parameter("self_attn.sinks", model.sizes.heads)),
            window: Window::sliding(size.filter(|_| is_sliding)),
            ..model.attention(layer)
        };
        let experts = experts(config, layer, model.sizes.hidden)?;
        Ok(model.block(layer, attention, experts))
    })
}

fn experts(config: &JsonFile, layer: &mut Scope<'_>, hidden: usize) -> Result<ExpertsSpec> {
    let Mixture { count, chosen, width } =
        Mixture::read(config, "num_experts_per_tok", "intermediate_size")?;
    let clamp = Some(Clamp {
        limit: config.positive_or("swiglu_limit", 7.0)?,
        slope: config.positive_or("swiglu_alpha", 1.702)?,
    });
    let router = layer.router("mlp.router", hidden, count, true);
    layer.is_transposed = true;
    let expert = |index| {
        let [input, output] =
            ["gate_up", "down"].map(|name| format!("mlp.experts.{index}.{name}_proj"));
        let input =
            layer.interleaved(&input, Interleaving { parts: 2, run: 1 }, [hidden, width], true);
        let output = layer.linear(&output, width, hidden, true);
        MlpSpec { clamp, ..MlpSpec::new(input, Activation::Sigmoid, output) }
    };
    Ok(mixture::of(router, chosen, (0..count).map(expert).collect()))
}

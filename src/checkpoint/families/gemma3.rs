//! Gemma 3's text models: Llama with norms on both sides of each branch, and sliding layers whose
//! rope is their own.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    llama::Llama,
    sizes::{is_sliding, sliding_window},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Norm, Scope},
    rope::Rope,
    spec::{AttentionSpec, BlockSpec, ModelSpec, Norms, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    tokenizer: Style::Usually(Class::Gemma),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_set(&["final_logit_softcapping"])?;
    let config = &config.with_defaults(json!({
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": true,
    }));
    let has_bias = config.or("attention_bias", false)?;
    let model = Llama {
        norm: Norm::RmsPlusOne(config.epsilon_or("rms_norm_eps", 1e-6)?),
        activation: Activation::read(config, "hidden_activation", Activation::GeluTanh)?,
        qkv_bias: has_bias,
        output_bias: has_bias,
        ..Llama::read(config)?
    };
    let mut full = Rope::layer_parameters(config, "full_attention", config.or("rope_theta", 1e6)?)?;
    full.fields.extend(config.section(&["rope_scaling"])?.fields);
    let local_theta = config.positive_or("rope_local_base_freq", 1e4)?;
    let sliding = Rope::layer_parameters(config, "sliding_attention", local_theta)?;
    let rope = |parameters| Rope::of_whole_heads(config, parameters, model.sizes.head_size);
    config.size_or("sliding_window", 1)?;
    let pattern = config.size_or("sliding_window_pattern", 6)?;
    let scale = config.positive_or("query_pre_attn_scalar", 256.0)?.powf(-0.5);

    let norms = |layer: &mut Scope<'_>, input, output| Norms {
        output: Some(model.norm(layer, output)),
        ..Norms::pre(model.norm(layer, input))
    };
    let mut spec = model.spec(vec![rope(&full)?, rope(&sliding)?], |layer, index| {
        let is_sliding = is_sliding(config, index)?.unwrap_or((index + 1) % pattern != 0);
        Ok(BlockSpec {
            attention_norms: norms(layer, "input_layernorm", "post_attention_layernorm"),
            attention: AttentionSpec {
                qk_norms: Some(model.qk_norms(layer)),
                rope: Some(usize::from(is_sliding)),
                scale,
                window: if is_sliding { sliding_window(config)? } else { Window::CAUSAL },
                ..model.attention(layer)
            },
            mlp_norms: norms(layer, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
            mlp: model.mlp(layer),
        })
    })?;
    spec.input.scale = Some((model.sizes.hidden as f64).sqrt());
    Ok(spec)
}

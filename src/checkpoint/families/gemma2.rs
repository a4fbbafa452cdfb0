//! Gemma 2: Llama with norms on both sides of each branch, capped scores, and a window in every
//! second layer. The later Gemmas start from it.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    llama::Llama,
    sizes::{is_sliding_or, sliding_window, soft_cap},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Norm, Scope},
    rope::Rope,
    spec::{AttentionSpec, Branch, MlpSpec, ModelSpec, Norms, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gemma2",
    class: "Gemma2ForCausalLM",
    tokenizer: Style::Usually(Class::Gemma),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &with_defaults(config);
    let model = read(config, Norm::RmsPlusOne)?;
    let mut spec =
        model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
            let is_sliding = is_sliding_or(config, index, 2)?;
            let attention = AttentionSpec {
                scale: scale(config)?,
                soft_cap: soft_cap(config, "attn_logit_softcapping", Some(50.0))?,
                window: if is_sliding { sliding_window(config)? } else { Window::CAUSAL },
                ..model.attention(layer)
            };
            let mlp = model.mlp(layer);
            Ok(block(&model, layer, attention, mlp))
        })?;
    spec.stack.input.scale = Some((model.sizes.hidden as f64).sqrt());
    spec.logits.soft_cap = soft_cap(config, "final_logit_softcapping", Some(30.0))?;
    Ok(spec)
}

pub fn with_defaults(config: &JsonFile) -> JsonFile {
    config.with_defaults(json!({
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": true,
    }))
}

/// `norm` is given its epsilon.
pub fn read(config: &JsonFile, norm: fn(f64) -> Norm) -> Result<Llama> {
    config.size_or("sliding_window", 1)?;
    Ok(Llama {
        norm: norm(config.epsilon_or("rms_norm_eps", 1e-6)?),
        activation: Activation::read(config, "hidden_activation", Activation::GeluTanh)?,
        ..Llama::with_attention_bias(config)?
    })
}

pub fn scale(config: &JsonFile) -> Result<f64> {
    Ok(config.positive_or("query_pre_attn_scalar", 256.0)?.powf(-0.5))
}

pub fn block(
    model: &Llama,
    layer: &mut Scope<'_>,
    attention: AttentionSpec,
    mlp: MlpSpec,
) -> Vec<Branch> {
    let mut norms = |input, output| Norms {
        output: Some(model.norm(layer, output)),
        ..Norms::pre(model.norm(layer, input))
    };
    vec![
        Branch::new(norms("input_layernorm", "post_attention_layernorm"), attention),
        Branch::new(norms("pre_feedforward_layernorm", "post_feedforward_layernorm"), mlp),
    ]
}

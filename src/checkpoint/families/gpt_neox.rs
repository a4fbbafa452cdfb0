//! GPT-NeoX, as in Pythia: attention and the MLP side by side, and a rope on part of each head.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    sizes::{SizeKeys, Sizes},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Interleaving, Modules, Norm, Scope},
    rope::Rope,
    spec::{AttentionSpec, Branch, MlpSpec, ModelSpec, Norms, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gpt_neox",
    class: "GPTNeoXForCausalLM",
    tokenizer: Style::Usually(Class::GptNeoX),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let sizes @ Sizes { vocabulary, hidden, .. } = Sizes::read(config, &SizeKeys::BERT)?;
    let norm = Norm::Layer(config.epsilon_or("layer_norm_eps", 1e-5)?);
    let activation = Activation::read(config, "hidden_act", Activation::Gelu)?;
    let scaling = config.section(&["rope_scaling", "rope_parameters"])?.with_defaults(json!({
        "rope_theta": config.or("rotary_emb_base", 1e4)?,
        "partial_rotary_factor": config.or("rotary_pct", 0.25)?,
    }));
    let rope = Rope::of_part(config, &scaling, sizes.head_size)?;

    let mut modules = Modules::new(&["gpt_neox."], "embed_in", vocabulary, hidden);
    modules.aliases = &[("embed_out", "lm_head")];
    let mut blocks = Vec::new();
    for index in 0..sizes.layers {
        let mut layer = modules.under(format!("layers.{index}."));
        let has_bias = config.or("attention_bias", true)?;
        let attention =
            AttentionSpec { rope: Some(0), ..attention(&sizes, &mut layer, "attention", has_bias) };
        let mut branches = block(&sizes, &mut layer, attention, activation, norm);
        branches[1].is_parallel = config.or("use_parallel_residual", true)?;
        blocks.push(branches);
    }
    let final_norm = Some(modules.under("").norm("final_layer_norm", hidden, norm, true));
    modules.add_lm_head("lm_head", config.or("tie_word_embeddings", false)?);
    let mut spec = ModelSpec::new(modules, blocks, rope.max_length());
    spec.stack.final_norm = final_norm;
    spec.stack.ropes = vec![rope];
    Ok(spec)
}

/// One layer gives each head's query, key and value in turn.
pub fn attention(
    sizes: &Sizes,
    layer: &mut Scope<'_>,
    path: &str,
    has_bias: bool,
) -> AttentionSpec {
    let hidden = sizes.hidden;
    let by_head = Interleaving { parts: 3, run: sizes.head_size };
    let qkv = layer.interleaved(&format!("{path}.query_key_value"), by_head, [hidden; 2], has_bias);
    let output = layer.linear(&format!("{path}.dense"), hidden, hidden, has_bias);
    sizes.attention(qkv, output, Window::CAUSAL)
}

pub fn block(
    sizes: &Sizes,
    layer: &mut Scope<'_>,
    attention: AttentionSpec,
    activation: Activation,
    norm: Norm,
) -> Vec<Branch> {
    let Sizes { hidden, intermediate, .. } = *sizes;
    let input = layer.fused("mlp.dense_h_to_4h", &[intermediate], hidden, true);
    let output = layer.linear("mlp.dense_4h_to_h", intermediate, hidden, true);
    let mut before = |name| Norms::pre(layer.norm(name, hidden, norm, true));
    vec![
        Branch::new(before("input_layernorm"), attention),
        Branch::new(before("post_attention_layernorm"), MlpSpec::new(input, activation, output)),
    ]
}

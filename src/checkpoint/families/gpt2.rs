//! GPT-2: learned positions, layer norms, and weights that are stored as inputs by outputs.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    sizes::{SizeKeys, Sizes},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Modules, Norm},
    spec::{Branch, MlpSpec, ModelSpec, Norms, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gpt2",
    class: "GPT2LMHeadModel",
    tokenizer: Style::Usually(Class::Gpt2),
    describe,
};

const KEYS: SizeKeys = SizeKeys {
    hidden: "n_embd",
    intermediate: "n_inner",
    layers: "n_layer",
    heads: "n_head",
    positions: "n_positions",
    has_head_keys: false,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({"n_inner": 4 * config.size("n_embd")?}));
    let sizes = Sizes::read(config, &KEYS)?;
    let Sizes { vocabulary, hidden, intermediate, positions, .. } = sizes;
    let norm = Norm::Layer(config.epsilon_or("layer_norm_epsilon", 1e-5)?);
    let activation = Activation::read(config, "activation_function", Activation::GeluTanh)?;

    let mut modules = Modules::new(&["model.", "transformer."], "wte", vocabulary, hidden);
    let table = modules.under("").embedding("wpe", positions, hidden);
    let mut blocks = Vec::new();
    for index in 0..sizes.layers {
        let mut layer = modules.under(format!("h.{index}."));
        layer.is_transposed = true;
        let qkv = layer.fused("attn.c_attn", &sizes.qkv_widths(), hidden, true);
        let output = layer.linear("attn.c_proj", hidden, hidden, true);
        let mut attention = sizes.attention(qkv, output, Window::CAUSAL);
        if !config.or("scale_attn_weights", true)? {
            attention.scale = 1.0;
        }
        if config.or("scale_attn_by_inverse_layer_idx", false)? {
            attention.scale /= (index + 1) as f64;
        }
        let mlp = MlpSpec::new(
            layer.separate(&[("mlp.c_fc", intermediate)], hidden, true),
            activation,
            layer.linear("mlp.c_proj", intermediate, hidden, true),
        );
        blocks.push(vec![
            Branch::new(Norms::pre(layer.norm("ln_1", hidden, norm, true)), attention),
            Branch::new(Norms::pre(layer.norm("ln_2", hidden, norm, true)), mlp),
        ]);
    }
    let final_norm = Some(modules.under("").norm("ln_f", hidden, norm, true));
    modules.add_lm_head("lm_head", config.or("tie_word_embeddings", true)?);
    let mut spec = ModelSpec::new(modules, blocks, positions);
    spec.stack.input.positions = Some(table);
    spec.stack.final_norm = final_norm;
    Ok(spec)
}

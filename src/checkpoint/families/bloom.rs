//! BLOOM: GPT-NeoX's layers, one after the other, with ALiBi in place of positions.

use berth_core::error::Result;
use serde_json::{Value, json};

use super::{
    family::Family,
    gpt_neox,
    sizes::{SizeKeys, Sizes},
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Modules, Norm},
    spec::{AttentionSpec, ModelSpec},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "bloom",
    class: "BloomForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

/// What it was trained on. Its config sets no limit.
const POSITIONS: usize = 2048;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_set(&["apply_residual_connection_post_layernorm"])?;
    // transformers then leaves out two biases.
    if config.or("pretraining_tp", 1)? > 1 {
        config.refuse_set(&["slow_but_exact"])?;
    }
    let given = |key: &str| config.fields.get(key).cloned().unwrap_or(Value::Null);
    let config = &mut config.with_defaults(json!({
        "hidden_size": given("n_embed"),
        "num_hidden_layers": given("n_layer"),
        "num_attention_heads": given("n_head"),
        "max_position_embeddings": config.or("seq_length", POSITIONS)?,
    }));
    let intermediate = 4 * config.size("hidden_size")?;
    config.set("intermediate_size", intermediate);
    let sizes @ Sizes { vocabulary, hidden, .. } = Sizes::read(config, &SizeKeys::BERT)?;
    let norm = Norm::Layer(config.epsilon_or("layer_norm_epsilon", 1e-5)?);

    let mut modules = Modules::new(&["transformer."], "word_embeddings", vocabulary, hidden);
    let first_norm = modules.under("").norm("word_embeddings_layernorm", hidden, norm, true);
    let mut blocks = Vec::new();
    for index in 0..sizes.layers {
        let mut layer = modules.under(format!("h.{index}."));
        let attention = AttentionSpec {
            slopes: Some(slopes(sizes.heads)),
            ..gpt_neox::attention(&sizes, &mut layer, "self_attention", true)
        };
        blocks.push(gpt_neox::block(&sizes, &mut layer, attention, Activation::GeluTanh, norm));
    }
    let final_norm = Some(modules.under("").norm("ln_f", hidden, norm, true));
    modules.add_lm_head("lm_head", config.or("tie_word_embeddings", true)?);
    let mut spec = ModelSpec::new(modules, blocks, sizes.positions);
    spec.stack.input.norm = Some(first_norm);
    spec.stack.final_norm = final_norm;
    Ok(spec)
}

/// They fall evenly to 2⁻⁸ over a power of two of heads. Further heads get those halfway between.
fn slopes(heads: usize) -> Vec<f32> {
    let even = 1 << heads.ilog2();
    let steps = (1..=even).map(f64::from).chain((0..).map(|step| f64::from(step) + 0.5));
    steps.take(heads).map(|step| (-8.0 * step / f64::from(even)).exp2() as f32).collect()
}

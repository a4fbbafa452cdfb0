//! OLMo 2: Llama with a norm after each branch in place of before it, and one over all the heads.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama};
use crate::{
    json_file::JsonFile,
    modules::Scope,
    rope::Rope,
    spec::{AttentionSpec, Branch, ModelSpec, Norms},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "olmo2",
    class: "Olmo2ForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = read(config)?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, _| {
        let attention = model.attention(layer);
        Ok(block(&model, layer, attention))
    })
}

pub fn read(config: &JsonFile) -> Result<Llama> {
    Llama::with_attention_bias(&config.with_defaults(json!({"rms_norm_eps": 1e-5})))
}

pub fn block(model: &Llama, layer: &mut Scope<'_>, attention: AttentionSpec) -> Vec<Branch> {
    let [queries, keys, _] = model.sizes.qkv_widths();
    let mut norm = |name, width| Some(layer.norm(name, width, model.norm, false));
    let norms = [norm("self_attn.q_norm", queries), norm("self_attn.k_norm", keys), None];
    let mlp = model.mlp(layer);
    let mut after = |name| Norms { output: Some(model.norm(layer, name)), ..Norms::default() };
    vec![
        Branch::new(after("post_attention_layernorm"), AttentionSpec { norms, ..attention }),
        Branch::new(after("post_feedforward_layernorm"), mlp),
    ]
}

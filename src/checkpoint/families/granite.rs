//! Granite: Llama with a multiplier on its embedding, its scores, its branches and its logits.

use berth_core::error::Result;

use super::{family::Family, llama::Llama};
use crate::{
    json_file::JsonFile,
    modules::Scope,
    rope::Rope,
    spec::{AttentionSpec, Body, ModelSpec},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "granite",
    class: "GraniteForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = Llama::with_biases(config)?;
    spec(config, &model, |layer| model.mlp(layer).into())
}

pub fn spec(
    config: &JsonFile,
    model: &Llama,
    mlp: impl Fn(&mut Scope<'_>) -> Body,
) -> Result<ModelSpec> {
    let scale = config.positive_or("attention_multiplier", 1.0)?;
    let mut spec = model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, _| {
        let attention = AttentionSpec { scale, ..model.attention(layer) };
        let mlp = mlp(layer);
        Ok(model.block(layer, attention, mlp))
    })?;
    for branch in &mut spec.stack.branches {
        branch.scale = Some(config.positive_or("residual_multiplier", 1.0)?);
    }
    spec.stack.input.scale = Some(config.positive_or("embedding_multiplier", 1.0)?);
    spec.logits.scale = Some(1.0 / config.positive_or("logits_scaling", 1.0)?);
    Ok(spec)
}

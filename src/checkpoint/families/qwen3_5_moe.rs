//! Qwen3.5 with experts, and beside them one that every token gets.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    mixture::{self, Mixture},
    qwen3_5,
};
use crate::{
    json_file::JsonFile,
    spec::{Branch, ExpertsSpec, ModelSpec, Routing},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    class: "Qwen3_5MoeForCausalLM",
    tokenizer: Style::Always(Class::Qwen3_5),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let mixture = Mixture::read(config, "num_experts_per_tok", "moe_intermediate_size")?;
    let width = config.size("shared_expert_intermediate_size")?;
    let config =
        &config.with_defaults(json!({"intermediate_size": width, "num_key_value_heads": 2}));
    qwen3_5::spec(config, |model, layer, mixer| {
        let experts = mixture.spec(model, layer, "mlp.gate", "mlp.experts");
        let mut branches = model.block(layer, mixer, experts);
        let gate = layer.router("mlp.shared_expert_gate", model.sizes.hidden, 1, false);
        let shared = mixture::of(gate, 1, vec![model.mlp_at(layer, "mlp.shared_expert", width)]);
        let shared = ExpertsSpec { routing: Routing::Sigmoid, ..shared };
        branches.push(Branch::parallel(branches[1].norms, shared));
        Ok(branches)
    })
}

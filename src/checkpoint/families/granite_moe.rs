//! Granite with experts.

use berth_core::error::Result;

use super::{family::Family, granite, llama::Llama, mixture::Mixture};
use crate::{
    json_file::JsonFile,
    spec::ModelSpec,
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "granitemoe",
    class: "GraniteMoeForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = Llama::with_attention_bias(config)?;
    let mixture = Mixture::read(config, "num_experts_per_tok", "intermediate_size")?;
    let mut spec = granite::spec(config, &model, |layer| {
        mixture.spec(&model, layer, "block_sparse_moe.router", "block_sparse_moe.experts").into()
    })?;
    spec.modules.aliases = &[
        (".input_linear.weight", ".experts.gate_up_proj"),
        (".output_linear.weight", ".experts.down_proj"),
        (".router.layer", ".router"),
    ];
    Ok(spec)
}

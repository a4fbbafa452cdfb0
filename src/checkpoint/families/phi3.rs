//! Phi-3, 3.5 and 4: Llama with fused projections, which may turn only part of each head.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama, sizes::Sizes};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, MlpSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "phi3",
    class: "Phi3ForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }));
    let model = Llama::read(config)?;
    let Sizes { hidden, intermediate, head_size, .. } = model.sizes;
    let window = Window::sliding(config.get("sliding_window")?);
    model.spec(vec![read_rope(config, head_size)?], |layer, _| {
        let widths = model.sizes.qkv_widths();
        let qkv = layer.fused("self_attn.qkv_proj", &widths, hidden, false);
        let output = layer.linear("self_attn.o_proj", widths[0], hidden, false);
        let attention =
            AttentionSpec { rope: Some(0), ..model.sizes.attention(qkv, output, window) };
        let mlp = MlpSpec::new(
            layer.fused("mlp.gate_up_proj", &[intermediate; 2], hidden, false),
            model.activation,
            layer.linear("mlp.down_proj", intermediate, hidden, false),
        );
        Ok(model.block(layer, attention, mlp))
    })
}

fn read_rope(config: &JsonFile, head_size: usize) -> Result<Rope> {
    let mut parameters = Rope::parameters(config)?;
    // Its first checkpoints had other names for longrope.
    if ["su", "yarn"].contains(&Rope::kind(&parameters)?.as_str()) {
        parameters.set("rope_type", "longrope");
    }
    let mut rope = Rope::of_part(config, &parameters, head_size)?;
    rope.recomputes_keys = true;
    Ok(rope)
}

//! Phi-3, 3.5 and 4: Llama with fused projections, which may turn only part of each head.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama, sizes::Sizes};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, BlockSpec, MlpSpec, ModelSpec, Norms, Window},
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
        Ok(BlockSpec {
            attention_norms: Norms::pre(model.norm(layer, "input_layernorm")),
            attention: AttentionSpec {
                rope: Some(0),
                ..model.sizes.attention(qkv, output, window)
            },
            mlp_norms: Norms::pre(model.norm(layer, "post_attention_layernorm")),
            mlp: MlpSpec {
                input: layer.fused("mlp.gate_up_proj", &[intermediate; 2], hidden, false),
                activation: model.activation,
                output: layer.linear("mlp.down_proj", intermediate, hidden, false),
            },
        })
    })
}

fn read_rope(config: &JsonFile, head_size: usize) -> Result<Rope> {
    let mut parameters = Rope::parameters(config)?;
    // Its first checkpoints had other names for longrope.
    if ["su", "yarn"].contains(&Rope::kind(&parameters)?.as_str()) {
        parameters.fields.insert("rope_type".into(), "longrope".into());
    }
    let share = parameters.positive_or("partial_rotary_factor", 1.0)?;
    if share > 1.0 {
        return Err(config.refuse(format_args!("partial_rotary_factor cannot be {share}")));
    }
    let mut rope = Rope::new(config, &parameters, (head_size as f64 * share) as usize)?;
    rope.recomputes_keys = true;
    Ok(rope)
}

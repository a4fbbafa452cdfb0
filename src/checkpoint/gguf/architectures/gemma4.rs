//! Gemma 4. The plain keys describe its full layers, and a size that differs by layer is a list.

use berth_core::error::Result;
use serde_json::{Map, Value, json};

use crate::{gguf::architecture::Architecture, json_file::JsonFile, weights::Tensors};

pub const GEMMA4: Architecture = Architecture {
    model_type: "gemma4_text",
    keys: &[
        ("attention.key_length_swa", "sliding_head_dim"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("attention.value_length_swa", "sliding_head_dim"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        ("rope.dimension_count_swa", "sliding_turned"),
    ],
    names: &[
        ("ffn_norm", "pre_feedforward_layernorm"),
        ("inp_gate", "per_layer_input_gate"),
        ("layer_output_scale.weight", "layer_scalar"),
        ("per_layer_model_proj", "model.per_layer_model_projection"),
        ("per_layer_proj_norm", "model.per_layer_projection_norm"),
        ("per_layer_token_embd", "model.embed_tokens_per_layer"),
        ("post_norm", "post_per_layer_input_norm"),
        ("proj", "per_layer_projection"),
    ],
    restore,
    ..Architecture::plain("gemma4")
};

/// A frequency that is divided by more than this stands for no turn at all.
const STILL: f64 = 1e20;

fn restore(config: &mut JsonFile, tensors: &mut Tensors) -> Result<()> {
    let kinds: Vec<String> = config.required("layer_types")?;
    let sliding_size = config.size("sliding_head_dim")?;
    let mut layers = Map::new();
    for (index, kind) in kinds.iter().enumerate() {
        let size = if kind == "full_attention" { config.size("head_dim")? } else { sliding_size };
        let heads = of_layer(config, "num_key_value_heads", index);
        layers.insert(index.to_string(), json!({"head_dim": size, "num_key_value_heads": heads}));
    }
    let [first, last] = [0, kinds.len().saturating_sub(1)]
        .map(|index| of_layer(config, "intermediate_size", index));
    let has = |index: usize, module: &str| tensors.has_any(&format!("blk.{index}.{module}."));
    let derived = json!({
        "per_layer_config": layers,
        "num_key_value_heads": of_layer(config, "num_key_value_heads", 0),
        "use_double_wide_mlp": first != last,
        "intermediate_size": first,
        "attention_k_eq_v": (0..kinds.len()).any(|index| has(index, "attn_k") && !has(index, "attn_v")),
        "vocab_size_per_layer_input": tensors.rows_of("per_layer_token_embd."),
        "rope_parameters": ropes(config)?,
        "rope_scaling": null,
        // Its activations outgrow FP16.
        "dtype": "bfloat16",
    });
    config.set_all(derived);
    Ok(())
}

fn of_layer(config: &JsonFile, key: &str, index: usize) -> Value {
    let all = config.fields.get(key);
    all.and_then(|all| all.get(index)).or(all).cloned().unwrap_or_default()
}

fn ropes(config: &JsonFile) -> Result<Value> {
    let divisors: Vec<f64> = config.section(&["rope_scaling"])?.required("short_factor")?;
    let turned = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    if divisors[turned..].iter().any(|&divisor| divisor < STILL) {
        return Err(config.refuse("its rope_freqs are not those of Gemma 4"));
    }
    let sliding_size = config.size("sliding_head_dim")?;
    let sliding_turned = config.size_or("sliding_turned", sliding_size)?;
    Ok(json!({
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": config.get::<f64>("rope_theta")?,
            "partial_rotary_factor": turned as f64 / divisors.len() as f64,
        },
        "sliding_attention": {
            "rope_theta": config.get::<f64>("rope_local_base_freq")?,
            "partial_rotary_factor": sliding_turned as f64 / sliding_size as f64,
        },
    }))
}

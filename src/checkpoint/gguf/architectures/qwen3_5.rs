//! Qwen3.5. In the file the key heads take turns among the value heads, and in transformers each
//! has its own side by side.

use berth_core::error::Result;
use serde_json::json;

use crate::{
    gguf::{
        architecture::Architecture,
        tensors::{Swap, change_floats, of_modules, split},
    },
    json_file::JsonFile,
    weights::Tensors,
};

pub const QWEN3_5: Architecture = Architecture {
    model_type: "qwen3_5_text",
    keys: &[
        ("attention.recurrent_layers", "recurrent_layers"),
        ("full_attention_interval", "full_attention_interval"),
        ("nextn_predict_layers", "mtp_num_hidden_layers"),
        ("rope.dimension_sections", "mrope_section"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.inner_size", "linear_value_width"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ],
    names: &[
        ("attn_gate", "linear_attn.in_proj_z"),
        ("attn_qkv", "linear_attn.in_proj_qkv"),
        ("ssm_a", "linear_attn.A_log"),
        ("ssm_alpha", "linear_attn.in_proj_a"),
        ("ssm_beta", "linear_attn.in_proj_b"),
        ("ssm_conv1d", "linear_attn.conv1d"),
        ("ssm_dt.bias", "linear_attn.dt_bias"),
        ("ssm_norm", "linear_attn.norm"),
        ("ssm_out", "linear_attn.out_proj"),
    ],
    restore,
    ..Architecture::plain("qwen35")
};

fn restore(config: &mut JsonFile, tensors: &mut Tensors) -> Result<()> {
    let key_heads = config.size("linear_num_key_heads")?;
    let value_heads = config.size("linear_num_value_heads")?;
    let keys = key_heads * config.size("linear_key_head_dim")?;
    let values = config.size("linear_value_width")?;
    let kind = |is_linear| if is_linear { "linear_attention" } else { "full_attention" };
    let flags = config.get::<Vec<bool>>("recurrent_layers")?;
    // The file counts the layers that only draft tokens.
    let drafting = config.or("mtp_num_hidden_layers", 0)?;
    config.set_all(json!({
        "num_hidden_layers": config.size("num_hidden_layers")?.saturating_sub(drafting),
        "layer_types": flags.map(|flags| Vec::from_iter(flags.into_iter().map(kind))),
        "linear_value_head_dim": values / value_heads,
    }));

    split(tensors, "attn_qkv_gate", ["attn_qkv", "attn_gate"], 2 * keys + values);
    split(tensors, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], value_heads);
    let heads = Swap { start: 0, outer: value_heads / key_heads, inner: key_heads, run: 1 };
    let whole_heads = Swap { run: values / value_heads, ..heads };
    for (swap, modules) in [
        (heads, &["ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"][..]),
        (whole_heads, &["attn_gate"]),
        (Swap { start: 2 * keys, ..whole_heads }, &["attn_qkv", "ssm_conv1d"]),
    ] {
        of_modules(tensors, modules).for_each(|tensor| swap.rows(tensor));
    }
    whole_heads.columns(tensors, "ssm_out")?;

    for tensor in of_modules(tensors, &["ssm_conv1d"]) {
        if let [rows, taps] = *tensor.shape() {
            *tensor = tensor.reshaped(vec![rows, 1, taps])?;
        }
    }
    for (name, tensor) in &mut tensors.by_name {
        if name.ends_with(".ssm_a") {
            change_floats(tensor, |rate| (-rate).ln())?;
        } else if name.ends_with("norm.weight") && !name.ends_with("ssm_norm.weight") {
            change_floats(tensor, |weight| weight - 1.0)?;
        }
    }
    Ok(())
}

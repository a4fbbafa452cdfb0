//! Gemma 2 and 3. One has been added to each norm's weight.

use berth_core::error::Result;

use crate::{
    gguf::{architecture::Architecture, tensors::change_floats},
    json_file::JsonFile,
    weights::Tensors,
};

pub const GEMMA2: Architecture = Architecture {
    names: &[("ffn_norm", "pre_feedforward_layernorm")],
    restore: |config, tensors| restore(config, tensors, 46),
    ..Architecture::plain("gemma2")
};

pub const GEMMA3: Architecture = Architecture {
    name: "gemma3",
    model_type: "gemma3_text",
    restore: |config, tensors| restore(config, tensors, 62),
    ..GEMMA2
};

/// The 27B model scales its scores in its own way, and only its number of layers shows it.
fn restore(config: &mut JsonFile, tensors: &mut Tensors, layers_of_27b: usize) -> Result<()> {
    let scalar = match config.size("num_hidden_layers")? == layers_of_27b {
        true => config.size("hidden_size")? / config.size("num_attention_heads")?,
        false => config.size("head_dim")?,
    };
    config.set("query_pre_attn_scalar", scalar);
    // Its activations outgrow FP16.
    config.set("dtype", "bfloat16");
    let mut norms = tensors.by_name.iter_mut().filter(|(name, _)| name.ends_with("norm.weight"));
    norms.try_for_each(|(_, norm)| change_floats(norm, |weight| weight - 1.0))
}

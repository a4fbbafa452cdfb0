//! GPT-2. The file has a row of each weight for each output, and transformers a column.

use berth_core::error::Result;

use crate::{
    gguf::{architecture::Architecture, tensors::of_modules},
    json_file::JsonFile,
    weights::Tensors,
};

pub const GPT2: Architecture = Architecture {
    keys: &[
        ("attention.head_count", "n_head"),
        ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
        ("block_count", "n_layer"),
        ("context_length", "n_positions"),
        ("embedding_length", "n_embd"),
        ("feed_forward_length", "n_inner"),
    ],
    blocks: "h",
    names: &[
        ("token_embd", "wte"),
        ("position_embd", "wpe"),
        ("attn_norm", "ln_1"),
        ("attn_qkv", "attn.c_attn"),
        ("attn_output", "attn.c_proj"),
        ("ffn_norm", "ln_2"),
        ("ffn_up", "mlp.c_fc"),
        ("ffn_down", "mlp.c_proj"),
        ("output_norm", "ln_f"),
    ],
    restore,
    ..Architecture::plain("gpt2")
};

/// Levels are read by output in every family, so only floats are turned.
fn restore(_: &mut JsonFile, tensors: &mut Tensors) -> Result<()> {
    for tensor in of_modules(tensors, &["attn_qkv", "attn_output", "ffn_up", "ffn_down"]) {
        if tensor.datatype().is_float()
            && let Some(turned) = tensor.transposed()
        {
            *tensor = turned;
        }
    }
    Ok(())
}

//! GPT-NeoX and BLOOM. The file has all the queries' rows first, and transformers goes head by head.

use berth_core::error::Result;

use crate::{
    gguf::{
        architecture::Architecture,
        tensors::{Swap, of_modules},
    },
    json_file::JsonFile,
    weights::Tensors,
};

pub const GPT_NEOX: Architecture = Architecture {
    name: "gptneox",
    model_type: "gpt_neox",
    keys: &[
        ("attention.layer_norm_epsilon", "layer_norm_eps"),
        ("use_parallel_residual", "use_parallel_residual"),
    ],
    blocks: "layers",
    names: &[
        ("token_embd", "embed_in"),
        ("attn_qkv", "attention.query_key_value"),
        ("attn_output", "attention.dense"),
        ("ffn_up", "mlp.dense_h_to_4h"),
        ("ffn_down", "mlp.dense_4h_to_h"),
        ("output_norm", "final_layer_norm"),
    ],
    restore: |config, tensors| {
        config.set("rotary_pct", config.required::<f64>("partial_rotary_factor")?);
        restore(config, tensors)
    },
};

pub const BLOOM: Architecture = Architecture {
    name: "bloom",
    model_type: "bloom",
    keys: &[("attention.layer_norm_epsilon", "layer_norm_epsilon")],
    blocks: "h",
    names: &[
        ("token_embd", "word_embeddings"),
        ("token_embd_norm", "word_embeddings_layernorm"),
        ("attn_qkv", "self_attention.query_key_value"),
        ("attn_output", "self_attention.dense"),
        ("ffn_up", "mlp.dense_h_to_4h"),
        ("ffn_down", "mlp.dense_4h_to_h"),
        ("output_norm", "ln_f"),
    ],
    restore,
};

fn restore(config: &mut JsonFile, tensors: &mut Tensors) -> Result<()> {
    let inner = config.size("num_attention_heads")?;
    let by_head = Swap { start: 0, outer: 3, inner, run: config.size("head_dim")? };
    of_modules(tensors, &["attn_qkv"]).for_each(|tensor| by_head.rows(tensor));
    Ok(())
}

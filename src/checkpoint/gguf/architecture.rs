//! What llama.cpp's converter does to a family, and how that is undone.

use berth_core::error::Result;

use crate::{json_file::JsonFile, weights::Tensors};

/// As a file has them, and as transformers does.
pub type Names = &'static [(&'static str, &'static str)];

pub struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    /// The keys that only it has, without its name before them.
    pub keys: Names,
    /// The path of the list of blocks.
    pub blocks: &'static str,
    /// Modules or single tensors, with no block's number, that it names otherwise than Llama.
    pub names: Names,
    /// Completes the config, and mends the tensors, which still have the file's names.
    pub restore: fn(&mut JsonFile, &mut Tensors) -> Result<()>,
}

const LLAMA: Names = &[
    ("token_embd", "model.embed_tokens"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];

/// A tensor's block, if it is in one, and the rest of its name.
pub fn split_block(name: &str) -> (Option<&str>, &str) {
    match name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
        Some((index, rest)) => (Some(index), rest),
        None => (None, name),
    }
}

impl Architecture {
    /// One whose tensors are saved as they are, under the names that Llama's get.
    pub const fn plain(name: &'static str) -> Self {
        Self {
            name,
            model_type: name,
            keys: &[],
            blocks: "model.layers",
            names: &[],
            restore: |_, _| Ok(()),
        }
    }

    /// A tensor's name in transformers. One that has none stays in the body, where it is refused.
    pub fn rename(&self, saved: &str) -> String {
        let (block, name) = split_block(saved);
        let renamed = self.names.iter().chain(LLAMA).find_map(|(known, own)| {
            let ending = name.strip_prefix(known)?;
            (ending.is_empty() || ending.starts_with('.')).then(|| format!("{own}{ending}"))
        });
        match (block, renamed) {
            (Some(index), own) => {
                format!("{}.{index}.{}", self.blocks, own.as_deref().unwrap_or(name))
            }
            (None, Some(own)) => own,
            (None, None) => format!("{}.{name}", self.blocks),
        }
    }
}

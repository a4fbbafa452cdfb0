//! How llama.cpp's converter changes each family's tensors.

use berth_core::error::{Result, listed};

use crate::json_file::JsonFile;

pub struct Architecture {
    pub name: &'static str,
    pub model_type: &'static str,
    /// A head's two halves take turns in the rows of the queries and the keys.
    pub interleaves_heads: bool,
    /// One has been added to each norm's weight.
    pub raises_norms: bool,
    /// A block's modules that have other names than in [`LLAMA`].
    pub names: &'static [(&'static str, &'static str)],
}

const LLAMA: &[(&str, &str)] = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_qkv", "self_attn.qkv_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];

const fn plain(name: &'static str) -> Architecture {
    Architecture {
        name,
        model_type: name,
        interleaves_heads: false,
        raises_norms: false,
        names: &[],
    }
}

const fn like_llama(name: &'static str) -> Architecture {
    Architecture { interleaves_heads: true, ..plain(name) }
}

const fn like_gemma(name: &'static str, model_type: &'static str) -> Architecture {
    Architecture {
        model_type,
        raises_norms: true,
        names: &[("ffn_norm", "pre_feedforward_layernorm")],
        ..plain(name)
    }
}

const ALL: &[Architecture] = &[
    like_gemma("gemma2", "gemma2"),
    like_gemma("gemma3", "gemma3_text"),
    like_llama("granite"),
    like_llama("llama"),
    plain("olmo2"),
    Architecture { names: &[("ffn_up", "mlp.gate_up_proj")], ..plain("phi3") },
    plain("qwen2"),
    plain("qwen3"),
    like_llama("smollm3"),
];

impl Architecture {
    pub fn of(metadata: &JsonFile) -> Result<&'static Self> {
        if let Some(kind) = metadata.get::<String>("general.type")?.filter(|kind| kind != "model") {
            return Err(metadata.refuse(format_args!("its general.type is {kind}, and not model")));
        }
        let name: String = metadata.required("general.architecture")?;
        let has_experts = metadata.or(&format!("{name}.expert_count"), 0)? > 0;
        ALL.iter().find(|known| known.name == name && !has_experts).ok_or_else(|| {
            let experts = if has_experts { " with experts" } else { "" };
            metadata
                .refuse(format_args!(
                    "the architecture {name}{experts} is not implemented for GGUF"
                ))
                .advise(format!("berth reads {}", listed(ALL.iter().map(|known| known.name))))
                .advise("or serve the checkpoint that it was made from")
        })
    }

    /// A module's path in transformers. One that has none keeps its own.
    pub fn path(&self, saved: &str) -> String {
        let in_block = || {
            let (index, name) = saved.strip_prefix("blk.")?.split_once('.')?;
            let known = self.names.iter().chain(LLAMA).find(|known| known.0 == name);
            Some(format!("model.layers.{index}.{}", known.map_or(name, |known| known.1)))
        };
        match saved {
            "token_embd" => "model.embed_tokens".into(),
            "output_norm" => "model.norm".into(),
            "output" => "lm_head".into(),
            _ => in_block().unwrap_or_else(|| format!("model.{saved}")),
        }
    }
}

//! A file for each family whose tensors or keys llama.cpp's converter changes.

mod gemma2;
mod gemma4;
mod gpt2;
mod gpt_neox;
mod llama;
mod mistral3;
mod olmo2;
mod qwen3_5;

use berth_core::error::{Result, listed};

use super::architecture::Architecture;
use crate::json_file::JsonFile;

const PHI3: Architecture = Architecture {
    names: &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")],
    ..Architecture::plain("phi3")
};

const ALL: &[Architecture] = &[
    gpt_neox::BLOOM,
    gemma2::GEMMA2,
    gemma2::GEMMA3,
    gemma4::GEMMA4,
    gpt2::GPT2,
    gpt_neox::GPT_NEOX,
    llama::GRANITE,
    llama::LLAMA,
    mistral3::MISTRAL3,
    olmo2::OLMO2,
    PHI3,
    Architecture::plain("qwen2"),
    Architecture::plain("qwen3"),
    qwen3_5::QWEN3_5,
    llama::SMOLLM3,
];

pub fn of(metadata: &JsonFile) -> Result<&'static Architecture> {
    if let Some(kind) = metadata.get::<String>("general.type")?.filter(|kind| kind != "model") {
        return Err(metadata.refuse(format_args!("its general.type is {kind}, and not model")));
    }
    let name: String = metadata.required("general.architecture")?;
    let has_experts = metadata.or(&format!("{name}.expert_count"), 0)? > 0;
    ALL.iter().find(|known| known.name == name && !has_experts).ok_or_else(|| {
        let experts = if has_experts { " with experts" } else { "" };
        metadata
            .refuse(format_args!("the architecture {name}{experts} is not implemented for GGUF"))
            .advise(format!("berth reads {}", listed(ALL.iter().map(|known| known.name))))
            .advise("or serve the checkpoint that it was made from")
    })
}

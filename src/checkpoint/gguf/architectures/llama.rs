//! Llama and its like. A head's two halves take turns in the rows of the queries and the keys.

use berth_core::error::Result;

use crate::{
    gguf::{
        architecture::Architecture,
        tensors::{Swap, of_modules},
    },
    json_file::JsonFile,
    weights::Tensors,
};

pub const LLAMA: Architecture = Architecture { restore, ..Architecture::plain("llama") };

pub const GRANITE: Architecture = Architecture {
    keys: &[
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("logit_scale", "logits_scaling"),
        ("residual_scale", "residual_multiplier"),
    ],
    restore,
    ..Architecture::plain("granite")
};

pub const SMOLLM3: Architecture = Architecture {
    keys: &[("attention.rope_pattern", "no_rope_layers")],
    restore: |config, tensors| {
        let flags = config.get::<Vec<bool>>("no_rope_layers")?;
        config.set(
            "no_rope_layers",
            flags.map(|flags| Vec::from_iter(flags.into_iter().map(u8::from))),
        );
        restore(config, tensors)
    },
    ..Architecture::plain("smollm3")
};

pub fn restore(config: &mut JsonFile, tensors: &mut Tensors) -> Result<()> {
    let halves = Swap { start: 0, outer: config.size("head_dim")? / 2, inner: 2, run: 1 };
    of_modules(tensors, &["attn_q", "attn_k"]).for_each(|tensor| halves.rows(tensor));
    Ok(())
}

//! What the families with an encoder and a decoder have in common.

use berth_core::error::Result;

use crate::{
    json_file::JsonFile,
    modules::Modules,
    spec::{Front, ModelSpec, Stack, Tower},
};

/// With the one embedding, under each name that files have for it.
pub fn modules(vocabulary: usize, hidden: usize) -> Modules {
    let mut modules = Modules::new(&["model."], "shared", vocabulary, hidden);
    modules.aliases = &[
        ("encoder.embed_tokens", "shared"),
        ("decoder.embed_tokens", "shared"),
        ("final_logits_bias", "lm_head.bias"),
    ];
    modules.shares_embedding = true;
    modules.unread.extend(["encoder.version", "decoder.version"].map(String::from));
    modules
}

/// The encoder comes first in each pair.
pub fn spec(
    config: &JsonFile,
    modules: Modules,
    front: Front,
    [encoder, decoder]: [Stack; 2],
    [source_length, max_length]: [usize; 2],
) -> Result<ModelSpec> {
    const KEY: &str = "decoder_start_token_id";
    let spec = ModelSpec::new(modules, Vec::new(), max_length);
    let start: u32 = config.required(KEY)?;
    if start as usize >= spec.vocabulary() {
        return Err(config.refuse(format_args!("{KEY} cannot be {start}")));
    }
    let tower = Tower { front, stack: encoder, max_length: source_length, connector: None };
    Ok(ModelSpec { stack: decoder, tower: Some(tower), start_token: Some(start), ..spec })
}

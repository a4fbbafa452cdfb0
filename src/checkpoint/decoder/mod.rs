//! Checkpoints that generate text.

pub(crate) mod chat;
mod generation_config;
mod jinja;
mod tokenizer;

use std::path::Path;

use berth_core::error::{Result, listed};
pub use generation_config::{GenerationConfig, Rules};
pub use tokenizer::DecoderTokenizer;

use crate::{
    families::{DECODERS, ENCODERS, Family},
    json_file::JsonFile,
    stored::Stored,
    weights::Tensors,
};

/// A decoder whose files have been checked against one another, and mapped but not yet read.
pub struct Checkpoint {
    pub stored: Stored,
    pub text: DecoderTokenizer,
    pub generation: GenerationConfig,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let config = JsonFile::read(&folder.join("config.json"))?;
        let family = family_of(&config)?;
        refuse_bidirectional(&config)?;
        let spec = family.spec(&config)?;
        let generation = generation_config::file_in(folder, &config)?;
        let tensors = Tensors::map_checkpoint(folder)?;
        Ok(Self {
            generation: GenerationConfig::read(&generation, spec.vocabulary())?,
            stored: Stored::new(spec, family.class.into(), &config, tensors)?,
            text: DecoderTokenizer::of_model(folder, &config, &generation, family.tokenizer)?,
        })
    }
}

pub(crate) fn refuse_bidirectional(config: &JsonFile) -> Result<()> {
    config.refuse_set(&["use_bidirectional_attention"])?;
    if config.or("is_causal", true)? { Ok(()) } else { Err(config.unimplemented("is_causal")) }
}

fn family_of(config: &JsonFile) -> Result<&'static Family> {
    let name = config.class()?.map_or_else(|| config.required::<String>("model_type"), Ok)?;
    let is_named =
        |family: &&Family| name.eq_ignore_ascii_case(family.class) || name == family.model_type;
    DECODERS.iter().find(is_named).ok_or_else(|| {
        let encoders = listed(ENCODERS.iter().map(|family| family.model_type));
        config
            .lack(format_args!("the architecture {name} is not implemented"))
            .advise(format!("berth runs {}", listed(DECODERS.iter().map(|family| family.class))))
            .advise(format!("and encoders of the types {encoders}"))
            .advise("another model can be served, for tensors only, as a TorchScript trace")
    })
}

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
    families::{DECODERS, ENCODERS, Family, multimodal},
    gguf::{Gguf, is_gguf},
    json_file::JsonFile,
    spec::ModelSpec,
    stored::Stored,
    tokenizer::{Class, Style},
    weights::Tensors,
};

/// A decoder whose files have been checked against one another, and mapped but not yet read.
pub struct Checkpoint {
    pub stored: Stored,
    pub text: DecoderTokenizer,
    pub generation: GenerationConfig,
}

impl Checkpoint {
    /// A folder, or a GGUF file.
    pub fn open(place: &Path) -> Result<Self> {
        if is_gguf(place) { Self::open_gguf(place) } else { Self::open_folder(place) }
    }

    fn open_gguf(file: &Path) -> Result<Self> {
        let Gguf { metadata, config, generation, tensors } = Gguf::open(file)?;
        let (family, config) = text_model(config)?;
        let spec = family.spec(&config)?;
        Ok(Self {
            generation: GenerationConfig::read(&generation, spec.vocabulary())?,
            stored: Stored::new(spec, family.class.into(), &config, tensors)?,
            text: DecoderTokenizer::of_gguf(&metadata, family.tokenizer)?,
        })
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let (family, config, spec) = describe(folder)?;
        let generation = generation_config::file_in(folder, &config)?;
        let tensors = Tensors::map_checkpoint(folder)?;
        Ok(Self {
            generation: GenerationConfig::read(&generation, spec.vocabulary())?,
            stored: Stored::new(spec, family.class.into(), &config, tensors)?,
            text: DecoderTokenizer::of_model(folder, &config, &generation, family.tokenizer)?,
        })
    }
}

/// All that `config.json` alone can show.
pub(crate) fn describe(folder: &Path) -> Result<(&'static Family, JsonFile, ModelSpec)> {
    let (family, config) = text_model(JsonFile::read(&folder.join("config.json"))?)?;
    refuse_bidirectional(&config)?;
    let spec = family.spec(&config)?;
    Ok((family, config, spec))
}

/// For a model that transformers runs, which has saved its tokenizer in another folder.
pub fn text_for_transformers(
    folder: &Path,
    saved: &Path,
    vocabulary: usize,
) -> Result<(DecoderTokenizer, GenerationConfig)> {
    let config = JsonFile::read(&folder.join("config.json"))?;
    let generation = generation_config::file_in(folder, &config)?;
    let text =
        DecoderTokenizer::of_model(saved, &config, &generation, Style::Always(Class::Plain))?;
    Ok((text, GenerationConfig::read(&generation, vocabulary)?))
}

/// Whether its config names a class that generates from a prompt alone.
pub fn is_causal(folder: &Path) -> bool {
    let Ok(config) = JsonFile::read(&folder.join("config.json")) else { return false };
    let class = config.class().ok().flatten().unwrap_or_default();
    let has_text_model =
        class.ends_with("ForConditionalGeneration") && config.is_set("text_config");
    let generates =
        class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel") || has_text_model;
    generates && !config.is_set("is_encoder_decoder")
}

pub(crate) fn refuse_bidirectional(config: &JsonFile) -> Result<()> {
    const KEY: &str = "use_bidirectional_attention";
    if config.fields.get(KEY).is_none_or(|tokens| tokens != "vision") {
        config.refuse_set(&[KEY])?;
    }
    config.refuse_other("is_causal", true)
}

fn text_model(config: JsonFile) -> Result<(&'static Family, JsonFile)> {
    let name = config.class()?.map_or_else(|| config.required::<String>("model_type"), Ok)?;
    match multimodal::text_model(&name, &config)? {
        Some(inner) => Ok(inner),
        None => Ok((family_of(&name, &config)?, config)),
    }
}

fn family_of(name: &str, config: &JsonFile) -> Result<&'static Family> {
    let is_named =
        |family: &&Family| name.eq_ignore_ascii_case(family.class) || name == family.model_type;
    DECODERS.iter().find(is_named).ok_or_else(|| {
        let encoders = listed(ENCODERS.iter().map(|family| family.model_type));
        let wrappers = multimodal::WRAPPERS.iter().map(|&(_, class, _)| class);
        let classes = listed(DECODERS.iter().map(|family| family.class).chain(wrappers));
        config
            .lack(format_args!("the architecture {name} is not implemented"))
            .advise(format!("berth runs {classes}"))
            .advise(format!("and encoders of the types {encoders}"))
            .advise("another model can be served, for tensors only, as a TorchScript trace")
    })
}

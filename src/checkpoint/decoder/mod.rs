//! Checkpoints that generate text.

mod chat;
mod tokenizer;

use std::path::Path;

use berth_core::{
    error::{Result, listed},
    generation::SamplingParams,
};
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
    pub defaults: SamplingParams,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let config = JsonFile::read(&folder.join("config.json"))?;
        let family = family_of(&config)?;
        config.refuse_set(&["use_bidirectional_attention"])?;
        if !config.or("is_causal", true)? {
            return Err(config.unimplemented("is_causal"));
        }
        let spec = family.spec(&config)?;
        let generation = JsonFile::read_if_present(&folder.join("generation_config.json"))?;
        let tensors = Tensors::map_checkpoint(folder)?;
        Ok(Self {
            stored: Stored::new(spec, family.class.into(), &config, tensors)?,
            text: DecoderTokenizer::of_model(folder, &config, &generation, family.tokenizer)?,
            defaults: read_defaults(&generation)?,
        })
    }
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

fn read_defaults(file: &JsonFile) -> Result<SamplingParams> {
    let neutral = [("num_beams", 1.0), ("no_repeat_ngram_size", 0.0), ("typical_p", 1.0)];
    let numbers = neutral.into_iter().filter(|(key, neutral)| {
        file.get::<f64>(key).is_ok_and(|value| value.is_some_and(|value| value != *neutral))
    });
    let lists = ["bad_words_ids", "suppress_tokens"].into_iter().filter(|key| file.is_set(key));
    for key in numbers.map(|(key, _)| key).chain(lists) {
        tracing::warn!("{key} in {} has no effect", file.path.display());
    }
    Ok(SamplingParams {
        sample: file.get("do_sample")?,
        temperature: file.get("temperature")?,
        top_k: file.get::<i64>("top_k")?.map(|count| count.max(0) as usize),
        top_p: file.get("top_p")?,
        min_p: file.get("min_p")?,
        repetition_penalty: file.get("repetition_penalty")?,
        max_tokens: file.get("max_new_tokens")?,
    })
}

//! Checkpoints that generate text.

pub(crate) mod chat;
mod generation_config;
mod jinja;
mod speech;
mod tokenizer;

use std::path::Path;

use berth_core::{
    error::{Error, Result, listed},
    task::Task,
};
pub use generation_config::{GenerationConfig, Rules};
use serde_json::{Map, Value};
pub use speech::{FRAMES_PER_ROW, Opening, SpectrumSettings, SpeechConfig};
pub use tokenizer::DecoderTokenizer;

use crate::{
    families::{DECODERS, ENCODERS, Family, multimodal},
    gguf::{Gguf, is_gguf},
    image_reader::{ImageReader, VisionFiles},
    json_file::JsonFile,
    shard::Shard,
    spec::{Front, ModelSpec},
    stored::Stored,
    tokenizer::{Class, Style},
    vision::processor_in,
    weights::Tensors,
};

/// A decoder whose files have been checked against one another, and mapped but not yet read.
pub struct Checkpoint {
    pub stored: Stored,
    pub text: DecoderTokenizer,
    pub generation: GenerationConfig,
    /// An error says why it takes none.
    pub images: Result<ImageReader>,
    pub speech: Option<SpeechConfig>,
    /// What its config has for the pipeline of each task, by that task's name.
    pub task_parameters: Map<String, Value>,
}

impl Checkpoint {
    /// A folder, or a GGUF file. If it is to see, `sees_in` has the number of its shards.
    pub fn open(place: &Path, sees_in: Option<usize>) -> Result<Self> {
        if is_gguf(place) { Self::open_gguf(place) } else { Self::open_folder(place, sees_in) }
    }

    /// The first is what it does unless another is asked for.
    pub fn tasks(&self) -> &'static [Task] {
        match self.stored.spec.source_tower() {
            None => &[Task::TextGeneration],
            Some(_) if self.speech.is_some() => &[Task::SpeechRecognition],
            Some(_) => {
                &[Task::TextToText, Task::Summarization, Task::Translation, Task::TextGeneration]
            }
        }
    }

    fn open_gguf(file: &Path) -> Result<Self> {
        let Gguf { metadata, config, generation, tensors } = Gguf::open(file)?;
        let (family, config) = text_model(config)?;
        let spec = family.spec(&config)?;
        Ok(Self {
            generation: GenerationConfig::read(&generation, spec.vocabulary())?,
            stored: Stored::new(spec, family.class.into(), &config, tensors)?,
            text: DecoderTokenizer::of_gguf(&metadata, family.tokenizer)?,
            images: Err(takes_no_images()),
            speech: None,
            task_parameters: Map::new(),
        })
    }

    fn open_folder(folder: &Path, sees_in: Option<usize>) -> Result<Self> {
        let (family, config, mut spec) = describe(folder)?;
        let mut generation = generation_config::file_in(folder, &config)?;
        let tensors = Tensors::map_checkpoint(folder)?;
        let text = DecoderTokenizer::of_model(folder, &config, &generation, family.tokenizer)?;
        let mut speech = None;
        if let Some(tower) = spec.source_tower() {
            if let Front::Convolutions(_) = tower.front {
                speech = Some(SpeechConfig::read(folder, &config, &mut generation, tower, &text)?);
            }
            let own = generation.get::<u32>("decoder_start_token_id")?;
            spec.start_token =
                own.filter(|&id| (id as usize) < spec.vocabulary()).or(spec.start_token);
        }
        let generation = GenerationConfig::read(&generation, spec.vocabulary())?;
        let (stored, images) = match with_vision(folder, family, &config, &text, sees_in)? {
            Ok((stored, reader)) => (stored, Ok(reader)),
            Err(reason) => (Stored::new(spec, family.class.into(), &config, tensors)?, Err(reason)),
        };
        let task_parameters = config.section(&["task_specific_params"])?.fields;
        Ok(Self { stored, text, generation, images, speech, task_parameters })
    }
}

fn takes_no_images() -> Error {
    Error::bad_input("this model takes text, and no images")
}

/// The inner error says why it cannot see. Its text model is then served by itself.
fn with_vision(
    folder: &Path,
    family: &Family,
    text_config: &JsonFile,
    text: &DecoderTokenizer,
    shards: Option<usize>,
) -> Result<Result<(Stored, ImageReader)>> {
    let config = &JsonFile::read(&folder.join("config.json"))?;
    let name = name_of(config)?;
    let Some(add_vision) = multimodal::vision_of(&name) else { return Ok(Err(takes_no_images())) };
    let Some(shards) = shards else {
        return Ok(Err(Error::bad_input("this model takes no images, as --max-images is 0")));
    };
    let open = || {
        let processor = &processor_in(folder, "image_processor")?;
        let mut spec = family.spec(text_config)?;
        let files = VisionFiles { config, text_config, processor, spell: &|id| text.token(id) };
        let reader = add_vision(&files, &mut spec)?;
        Shard::check_count(&spec, shards)?;
        Ok((Stored::new(spec, name, text_config, Tensors::map_checkpoint(folder)?)?, reader))
    };
    Ok(open().map_err(|cause: Error| {
        tracing::warn!("its text model is served by itself, and takes no images: {cause}");
        Error::bad_input(
            "this model takes no images, as its tower could not be loaded; the log says why",
        )
    }))
}

/// Its class, or else its type.
fn name_of(config: &JsonFile) -> Result<String> {
    config.class()?.map_or_else(|| config.required("model_type"), Ok)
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
    let name = name_of(&config)?;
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
        let wrappers = multimodal::WRAPPERS.iter().map(|&(_, class, ..)| class);
        let classes = listed(DECODERS.iter().map(|family| family.class).chain(wrappers));
        config
            .lack(format_args!("the architecture {name} is not implemented"))
            .advise(format!("berth runs {classes}"))
            .advise(format!("and encoders of the types {encoders}"))
            .advise("another model can be served, for tensors only, as a TorchScript trace")
    })
}

//! Checkpoints that classify, tag and embed texts or images.

mod as_chat;
mod chain;
mod images;
mod pooling;
mod sentence;
mod splade;
mod task_config;
mod tokenizer;

use std::path::Path;

use berth_core::{
    error::{Error, Result, listed},
    task::Task,
};
pub use images::{ImageConfig, Similarity};
pub use pooling::HostStage;
pub use sentence::Sentence;
use serde_json::Value;
pub use task_config::TaskConfig;
pub use tokenizer::{EncoderTokenizer, Piece};

use crate::{
    activation::Activation,
    decoder::refuse_bidirectional,
    families::{DECODERS, ENCODERS, Family, PORTED},
    json_file::JsonFile,
    spec::{Head, HeadSpec, ModelSpec, Pooling, Stage, Verdict},
    stored::Stored,
    tokenizer::TokenizerConfig,
    weights::{ADAPTER_CONFIG, Tensors, holds_checkpoint},
};

/// An encoder whose files have been checked against one another, and mapped but not yet read.
pub struct Checkpoint {
    pub stored: Stored,
    pub task_config: TaskConfig,
}

pub(super) fn is_in(folder: &Path) -> bool {
    // A decoder with a pooling or a classifier is run for its states, as an encoder is.
    let is_encoder = |config: JsonFile| {
        family_of(&config).is_ok()
            || (decoder_of(&config).is_some()
                && (classifies(&config) || folder.join(chain::FILE).exists()))
    };
    if holds_checkpoint(folder) {
        return JsonFile::read(&folder.join("config.json")).is_ok_and(is_encoder);
    }
    // Older folders keep the encoder in a subfolder. An adapter's has this file too.
    folder.join(chain::FILE).exists() && !folder.join(ADAPTER_CONFIG).exists()
}

pub(super) fn has_family(folder: &Path) -> bool {
    JsonFile::read(&folder.join("config.json")).is_ok_and(|config| family_of(&config).is_ok())
}

impl Checkpoint {
    /// Without a task, or a pooling by sentence-transformers' name, it has those that it was saved with.
    pub fn open(whole: &Path, task: Option<Task>, pooling: Option<&str>) -> Result<Self> {
        let chain = chain::Chain::read(whole)?;
        let folder = chain.transformer().unwrap_or(whole);
        let config = JsonFile::read(&folder.join("config.json"))?;
        let decoder = decoder_of(&config);
        let family = decoder.map_or_else(|| family_of(&config), Ok)?;
        config.refuse_set(&["is_decoder"])?;
        // A class with code of its own may share nothing but the name.
        if !PORTED.contains(&family.model_type) {
            config.refuse_set(&["auto_map"])?;
        }
        let mut spec = family.spec(&config)?;
        if spec.tower.as_ref().is_some_and(|tower| tower.patches().is_some()) {
            if whole.join(chain::FILE).exists() || pooling.is_some() {
                return Err(config
                    .lack("a pooling or a modules.json on a model of images is not implemented"));
            }
            let sentence = Sentence::read(whole, &chain, &config)?;
            return Self::of_images(folder, family, &config, spec, sentence, task);
        }
        let verdict = chain.verdict(spec.vocabulary())?;
        if decoder.is_some() {
            read_as_encoder(&mut spec, &config, chain.has_pooling() || pooling.is_some(), verdict)?;
        } else if verdict.is_some() {
            return Err(config.refuse("a LogitScore needs a model that generates"));
        }
        if spec.max_length < 8 {
            let count = spec.max_length;
            return Err(config.refuse(format_args!("there cannot be only {count} positions")));
        }
        let mut sentence = Sentence::read(whole, &chain, &config)?;
        if let Some(mode) = pooling.and_then(|name| serde_json::from_value(name.into()).ok()) {
            sentence.pooling = vec![mode];
            sentence.is_defined = true;
        }
        let splade = match pooling {
            Some(splade::NAME) => Some(chain.splade()?.unwrap_or_default()),
            Some(_) => None,
            None => chain.splade()?,
        };
        let mut tensors = Tensors::map_checkpoint(folder)?;
        let pooled = if let Some(splade) = splade {
            sentence.is_defined = true;
            splade::head(&spec, splade, &config)?
        } else {
            let width = spec.hidden() * sentence.pooling.len();
            let stages = chain.stages(width, &mut spec.modules, &mut tensors)?;
            HeadSpec::pooled(Head::Pooled, &sentence.pooling, stages)
        };
        spec.heads.push(pooled);
        let class = config.class()?.unwrap_or(format!("{}Model", family.class));
        let stored = Stored::new(spec, class, &config, tensors)?;
        let tokenizer =
            EncoderTokenizer::read(&TokenizerConfig::of_model(folder, &config)?, family.tokenizer)?;
        keep_within_positions(&mut sentence, &config, &stored.spec, &tokenizer)?;
        if verdict.is_some()
            && sentence.chat.as_ref().is_some_and(|chat| !chat.shows_pairs(&tokenizer))
        {
            let cause = "its chat template does not show the roles query and document";
            return Err(Error::bad_file(folder, cause));
        }
        Ok(Self {
            task_config: TaskConfig::of_model(task, &config, &stored, tokenizer, sentence)?,
            stored,
        })
    }

    fn of_images(
        folder: &Path,
        family: &Family,
        config: &JsonFile,
        spec: ModelSpec,
        sentence: Sentence,
        task: Option<Task>,
    ) -> Result<Self> {
        let class = config.class()?.unwrap_or(format!("{}Model", family.class));
        let stored = Stored::new(spec, class, config, Tensors::map_checkpoint(folder)?)?;
        let tokenizer = match stored.spec.takes_text() {
            true => EncoderTokenizer::read(
                &TokenizerConfig::of_model(folder, config)?,
                family.tokenizer,
            )?,
            false => EncoderTokenizer::empty(),
        };
        let mut task_config = TaskConfig::of_model(task, config, &stored, tokenizer, sentence)?;
        task_config.images = Some(ImageConfig::read(folder, family, &stored)?.into());
        Ok(Self { stored, task_config })
    }
}

/// sentence-transformers truncates at the config's positions, even where the model takes more:
/// DeBERTa, and any family whose rope is scaled.
fn keep_within_positions(
    sentence: &mut Sentence,
    config: &JsonFile,
    spec: &ModelSpec,
    tokenizer: &EncoderTokenizer,
) -> Result<()> {
    let positions = config.size_or("max_position_embeddings", spec.max_length)?;
    let labels = config.fields.get("id2label").and_then(Value::as_object);
    let is_reranker = labels.is_some_and(|labels| labels.len() == 1);
    let longest = spec.max_length.min(tokenizer.max_length);
    if (sentence.truncates || is_reranker) && positions < longest {
        sentence.max_length.get_or_insert(positions);
    }
    Ok(())
}

fn classifies(config: &JsonFile) -> bool {
    matches!(config.class(), Ok(Some(class)) if class.ends_with("ForSequenceClassification"))
}

/// Gives a decoder a head that reads its last token.
fn read_as_encoder(
    spec: &mut ModelSpec,
    config: &JsonFile,
    has_pooling: bool,
    verdict: Option<Verdict>,
) -> Result<()> {
    if spec.source_tower().is_some() {
        let has_head =
            classifies(config) && !has_pooling && !spec.stages(Head::Sequence).is_empty();
        let lack = || config.lack("this head on an encoder-decoder model is not implemented");
        return has_head.then_some(()).ok_or_else(lack);
    }
    if spec.attentions().all(|attention| attention.window.after == 0) {
        refuse_bidirectional(config)?;
    }
    if !has_pooling && verdict.is_none() && !classifies(config) {
        return Err(config
            .lack("a decoder with no Pooling or LogitScore in modules.json is not implemented"));
    }
    if spec.stack.input.per_block.is_some() || spec.attentions().any(|each| each.borrows.is_some())
    {
        return Err(config.lack(
            "a decoder with shared keys, or inputs by layer, is implemented only for generation",
        ));
    }
    if let Some(verdict) = verdict {
        let logits = Stage::Linear(spec.modules.lm_head, Activation::Identity);
        let stages = vec![logits, Stage::LogOdds(verdict)];
        spec.heads.push(HeadSpec::pooled(Head::Sequence, &[Pooling::LastToken], stages));
        return Ok(());
    }
    let hidden = spec.hidden();
    let modules = &mut spec.modules;
    modules.all[modules.lm_head].is_optional = true;
    modules.is_tied = false;
    let score =
        Stage::Linear(modules.optional().classifier("score", hidden, false), Activation::Identity);
    spec.heads.push(HeadSpec {
        padding_id: config.get::<i64>("pad_token_id")?.and_then(|id| id.try_into().ok()),
        ..HeadSpec::pooled(Head::Sequence, &[Pooling::LastToken], vec![score])
    });
    Ok(())
}

fn decoder_of(config: &JsonFile) -> Option<&'static Family> {
    DECODERS.iter().find(|family| {
        config.fields.get("model_type").is_some_and(|name| name == family.model_type)
    })
}

fn family_of(config: &JsonFile) -> Result<&'static Family> {
    let model_type = config.get::<String>("model_type")?;
    let class = config.class()?.unwrap_or_default();
    let is_named = |family: &&Family| match &model_type {
        Some(model_type) => model_type == family.model_type,
        None => class.starts_with(family.class),
    };
    ENCODERS.iter().find(is_named).ok_or_else(|| {
        let known = listed(ENCODERS.iter().map(|family| family.model_type));
        let error = config.lack("this architecture is not implemented as an encoder");
        error.advise(format!("berth has {known}"))
    })
}

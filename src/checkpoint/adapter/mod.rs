//! Matches a PEFT LoRA adapter to a model. Every tensor is applied, or the adapter is refused.

mod config;
mod experts;
mod fit;

use std::{path::Path, sync::Arc};

use berth_core::{
    bad_input,
    error::{Error, Result},
    units::Size,
};
use config::Config;

pub use crate::weights::ADAPTER_CONFIG as CONFIG_FILE;
use crate::{
    change::Change,
    json_file,
    modules::{ModuleId, Modules},
    tokenization::Tokenization,
    weights::Tensors,
};

pub const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// All that is read, with the file that makes it an adapter first. A trainer leaves much more in the
/// same folder.
pub const FILES: &[&str] = &[
    CONFIG_FILE,
    WEIGHTS[0],
    WEIGHTS[1],
    "additional_chat_templates",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    SCRIPT,
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "source.spm",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    // sentence-transformers' own.
    "1_LogitScore",
    "1_Pooling",
    "1_SpladePooling",
    "2_Dense",
    "2_Normalize",
    "3_Dense",
    "config_sentence_transformers.json",
    "modules.json",
    "sentence_bert_config.json",
];
pub const SCRIPT: &str = "model.py";

pub struct AdapterFiles {
    pub changes: Vec<(ModuleId, Change)>,
    /// The rows of its embedding, which it may have resized.
    pub vocabulary: usize,
    pub tokenization: Tokenization,
    /// The text of its `model.py`.
    pub script: Option<String>,
}

impl AdapterFiles {
    pub fn read(
        folder: &Path,
        modules: &Modules,
        base: &Tokenization,
        memory: Size,
    ) -> Result<Self> {
        // FP32 weights may be held in half of their size, and a file has a header.
        let limit = Size(memory.0.saturating_mul(2).saturating_add(16 << 20));
        let config = Config::read(folder)?;
        let script = folder.join(SCRIPT);
        let script = script.exists().then(|| json_file::read_text(&script)).transpose()?;
        let path = WEIGHTS.into_iter().map(|name| folder.join(name)).find(|path| path.exists());
        let path = path.ok_or_else(|| bad_input!("it has no {}", WEIGHTS[0]))?;
        let Tensors { path, by_name } = Tensors::read(path, limit)?;
        let (changes, vocabulary) = fit::fit(by_name, &config, modules).map_err(|cause| {
            Error::bad_file(&path, cause).advise(match config.base() {
                Some(base) => format!("it was trained on {base}; serve it with that base"),
                None => "serve it with the base, and the config, that it was trained with".into(),
            })
        })?;
        let tokenization = match base {
            Tokenization::Decoder(text) => {
                Tokenization::Decoder(Arc::new(text.for_adapter(folder)?))
            }
            Tokenization::Encoder(task) => {
                Tokenization::Encoder(Arc::new(task.for_adapter(folder, &config.file, &changes)?))
            }
        };
        Ok(Self { changes, vocabulary, tokenization, script })
    }

    pub fn weight_count(&self) -> usize {
        self.changes.iter().map(|(_, change)| change.weight_count()).sum()
    }
}

/// The base that the adapter in this folder records, with its revision on the Hub.
pub fn recorded_base(folder: &Path) -> Result<Option<(String, String)>> {
    let config = Config::read(folder)?;
    let revision = config.file.or("revision", "main".to_owned())?;
    Ok(config.base().map(|base| (base.to_owned(), revision)))
}

//! Checkpoints of the BERT kind, which classify, tag and embed text.

mod architecture;
mod layout;
mod lexicon;
mod sentence;
mod task_kit;

use std::{path::Path, sync::Arc};

pub use architecture::Architecture;
use architecture::Family;
pub use layout::{Block, Head, Layout, Stage};
pub use lexicon::{Lexicon, Piece};
pub use sentence::{Pooling, Sentence};
pub use task_kit::TaskKit;

use super::{JsonFile, Stored, Tensors, read_half, tokenizer::Style, weights::holds_checkpoint};
use crate::{error::Failure, task::Task};

/// An encoder whose files have been checked against one another, and mapped but not yet read.
pub struct Checkpoint {
    pub architecture: Architecture,
    pub stored: Stored,
    pub kit: TaskKit,
}

pub(super) fn model_types() -> impl Iterator<Item = &'static str> {
    architecture::TYPES.into_iter().map(|(name, ..)| name)
}

pub(super) fn is_in(folder: &Path) -> bool {
    let is_encoder = |config: JsonFile| architecture::family_of(&config).is_some();
    match holds_checkpoint(folder) {
        true => JsonFile::read(&folder.join("config.json")).is_ok_and(is_encoder),
        // Older folders keep the encoder in a subfolder. An adapter's has this file too.
        false => {
            folder.join(sentence::FILE).exists()
                && !folder.join(super::adapter::CONFIG_FILE).exists()
        }
    }
}

impl Checkpoint {
    /// Without a task, it does the one that it was saved for.
    pub fn open(whole: &Path, task: Option<Task>) -> Result<Self, Failure> {
        let chain = sentence::Chain::read(whole)?;
        let folder = chain.transformer().unwrap_or(whole);
        let config = JsonFile::read(&folder.join("config.json"))?;
        let architecture = Architecture::read(&config)?;
        let sentence = Sentence::read(whole, &chain, &config)?;

        let ((mut layout, mut modules), mut tensors) =
            (Layout::of(&architecture), Tensors::map_checkpoint(folder)?);
        let width = architecture.hidden * sentence.pooling.len();
        layout.heads.push((Head::Pooled, chain.stages(width, &mut modules, &mut tensors)?));
        let stored = modules.fill(tensors, read_half(&config)?)?;
        let style =
            if architecture.family == Family::Roberta { Style::Roberta } else { Style::Bert };
        let lexicon = Lexicon::read(folder, style)?;
        let kit = TaskKit::of_model(task, &config, Arc::new(layout), &stored, lexicon, sentence)?;
        Ok(Self { architecture, stored, kit })
    }
}

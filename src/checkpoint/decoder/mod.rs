//! Checkpoints that generate text.

mod architecture;
mod chat;
mod layout;
mod rope;
mod text_kit;

use std::path::Path;

pub use architecture::Architecture;
pub use layout::{Block, Layout};
pub use rope::Rope;
pub use text_kit::TextKit;

use super::{JsonFile, Stored, Tensors};
use crate::{error::Failure, generation::Defaults};

/// A decoder whose files have been checked against one another, and mapped but not yet read.
pub struct Checkpoint {
    pub architecture: Architecture,
    pub layout: Layout,
    pub stored: Stored,
    pub text: TextKit,
    pub defaults: Defaults,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, Failure> {
        let config = JsonFile::read(&folder.join("config.json"))?;
        let architecture = Architecture::read(&config)?;
        let generation = JsonFile::read_if_present(&folder.join("generation_config.json"))?;
        let (layout, modules) = Layout::of(&architecture);
        Ok(Self {
            stored: modules.fill(Tensors::map_checkpoint(folder)?, architecture.half)?,
            text: TextKit::of_model(folder, &config, &generation, architecture.family)?,
            defaults: read_defaults(&generation)?,
            architecture,
            layout,
        })
    }
}

fn read_defaults(file: &JsonFile) -> Result<Defaults, Failure> {
    let neutral = [("num_beams", 1.0), ("no_repeat_ngram_size", 0.0), ("typical_p", 1.0)];
    let numbers = neutral.into_iter().filter(|(key, neutral)| {
        file.get::<f64>(key).is_ok_and(|value| value.is_some_and(|value| value != *neutral))
    });
    let lists = ["bad_words_ids", "suppress_tokens"].into_iter().filter(|key| file.is_set(key));
    for key in numbers.map(|(key, _)| key).chain(lists) {
        tracing::warn!("{key} in {} has no effect", file.path.display());
    }
    Ok(Defaults {
        sample: file.get("do_sample")?,
        temperature: file.get("temperature")?,
        top_k: file.get::<i64>("top_k")?.map(|count| count.max(0) as usize),
        top_p: file.get("top_p")?,
        min_p: file.get("min_p")?,
        repetition_penalty: file.get("repetition_penalty")?,
        max_tokens: file.get("max_new_tokens")?,
    })
}

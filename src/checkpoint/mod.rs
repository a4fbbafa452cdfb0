//! Reads Hugging Face checkpoints and PEFT adapters into plain data. No file's code is ever run.

pub mod adapter;
mod architecture;
mod chat;
mod json_file;
mod modules;
mod pickle;
mod rope;
mod text_kit;
mod tokenizer;
mod weights;

use std::path::Path;

pub use architecture::{Activation, Architecture};
pub use modules::{Block, ModuleId, Modules, Parameters, Shape};
pub use rope::Rope;
pub use text_kit::TextKit;
pub use weights::holds_checkpoint;

use crate::{error::Failure, generation::Defaults};
use json_file::JsonFile;
use weights::Tensors;

/// A decoder whose files have been checked against one another, and mapped but not yet read.
pub struct Checkpoint {
    pub architecture: Architecture,
    pub modules: Modules,
    /// By module. A head that is tied to the embedding has none.
    pub parameters: Vec<Option<Parameters>>,
    pub text: TextKit,
    pub defaults: Defaults,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, Failure> {
        let config = JsonFile::read(&folder.join("config.json"))?;
        let architecture = Architecture::read(&config)?;
        let generation = JsonFile::read_if_present(&folder.join("generation_config.json"))?;
        let mut modules = Modules::of(&architecture);
        let parameters = modules.take_parameters(Tensors::map_checkpoint(folder)?)?;
        Ok(Self {
            text: TextKit::of_model(folder, &config, &generation, architecture.family)?,
            defaults: read_defaults(&generation)?,
            architecture,
            modules,
            parameters,
        })
    }

    pub fn weight_count(&self) -> usize {
        let parameters = self.parameters.iter().flatten();
        let tensors = parameters.flat_map(|module| module.bias.iter().chain([&module.weight]));
        tensors.map(|tensor| tensor.elements().len()).sum()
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

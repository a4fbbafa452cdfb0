//! Matches a PEFT LoRA adapter to a model. Every tensor is applied, or the adapter is refused.

mod config;
mod fit;

use std::{path::Path, sync::Arc};

use config::Config;
pub use config::FILE as CONFIG_FILE;

use super::{Kit, ModuleId, Modules, Tensors, json_file};
use crate::{config::Size, error::Failure, tensor::HostTensor};

const WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// Every file that is read, with the one that makes it an adapter first. A trainer leaves much more in the same folder.
pub const FILES: [&str; 9] = [
    CONFIG_FILE,
    WEIGHTS[0],
    WEIGHTS[1],
    "chat_template.jinja",
    "config.json",
    "model.py",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

pub struct AdapterFiles {
    pub changes: Vec<(ModuleId, Change)>,
    /// The rows of its embedding, which it may have resized.
    pub vocabulary: usize,
    pub kit: Kit,
}

/// What an adapter does to one module.
#[derive(Default)]
pub struct Change {
    pub weight: Option<HostTensor>,
    pub bias: Option<HostTensor>,
    /// Rows of the weight that are replaced.
    pub rows: Option<(Vec<u32>, HostTensor)>,
    pub low_rank: Option<LowRank>,
}

/// Adds `scale * (x · aᵀ · bᵀ + bias)`.
pub struct LowRank {
    pub a: HostTensor,
    pub b: HostTensor,
    pub scale: f64,
    pub bias: Option<HostTensor>,
    /// DoRA: the length that each output's weights are then given.
    pub magnitude: Option<HostTensor>,
}

impl AdapterFiles {
    pub fn read(
        folder: &Path,
        modules: &Modules,
        kit: &Kit,
        memory: Size,
    ) -> Result<Self, Failure> {
        // FP32 weights may be held in half of their size, and a file has a header.
        let limit = Size(memory.0.saturating_mul(2).saturating_add(16 << 20));
        let config = Config::read(folder)?;
        let script = folder.join("model.py");
        if json_file::read_text(&script).is_ok_and(|code| code.contains("_formatter")) {
            return Err(Failure::io(
                &script,
                "this is a DJL formatter, and berth does not run Python",
            ));
        }
        let path = WEIGHTS.into_iter().map(|name| folder.join(name)).find(|path| path.exists());
        let path = path.ok_or_else(|| Failure::new(format!("it has no {}", WEIGHTS[0])))?;
        let Tensors { path, by_name } = Tensors::read(path, limit)?;
        let (changes, vocabulary) = fit::fit(by_name, &config, modules).map_err(|cause| {
            let failure = Failure::io(&path, cause);
            match config.base() {
                Some(base) => {
                    failure.line(format!("it was trained on {base}; serve it with that base"))
                }
                None => {
                    failure.line("serve it with the base, and the config, that it was trained with")
                }
            }
        })?;
        let kit = match kit {
            Kit::Decoder(text) => Kit::Decoder(Arc::new(text.for_adapter(folder)?)),
            Kit::Encoder(kit) => {
                Kit::Encoder(Arc::new(kit.for_adapter(folder, &config.file, &changes)?))
            }
        };
        Ok(Self { changes, vocabulary, kit })
    }

    pub fn weight_count(&self) -> usize {
        self.changes.iter().map(|(_, change)| change.weight_count()).sum()
    }
}

impl Change {
    pub fn weight_count(&self) -> usize {
        let low_rank = self.low_rank.iter().flat_map(|pair| [&pair.a, &pair.b]);
        let rows = self.rows.iter().map(|(_, values)| values);
        let tensors = self.weight.iter().chain(&self.bias).chain(rows).chain(low_rank);
        tensors.map(|tensor| tensor.elements().len()).sum()
    }
}

/// The base that the adapter in this folder records.
pub fn recorded_base(folder: &Path) -> Result<Option<String>, Failure> {
    Ok(Config::read(folder)?.base().map(str::to_owned))
}

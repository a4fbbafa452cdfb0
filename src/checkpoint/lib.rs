//! Reads Hugging Face checkpoints and PEFT adapters into plain data. No file's code is ever run.

mod activation;
pub mod adapter;
mod change;
mod cut;
pub mod decoder;
pub mod encoder;
mod experts;
mod families;
mod formats;
pub mod gguf;
pub mod grammar;
pub mod image_reader;
mod json_file;
mod labels;
mod mapping;
mod modules;
pub mod package;
pub mod pickle;
pub mod reply;
mod rope;
mod shard;
pub mod spec;
mod stored;
mod tokenization;
mod tokenizer;
mod unclaimed;
mod unused;
pub mod vision;
mod weights;

use std::path::Path;

pub use activation::Activation;
use berth_core::kind::ModelKind;
pub use change::{Change, LowRank};
pub use cut::{CodedPart, FloatPart, WeightPart};
pub use formats::{Code, CodedRow, Coding, Fine, Storage};
pub use labels::Labels;
pub use mapping::{mapping_faults, release_mapped_pages};
pub use modules::{ModuleId, Modules, Norm, Projection, Shape};
pub use rope::{Axis, Rope};
pub use shard::{Part, Shard};
pub use stored::Stored;
pub use tokenization::Tokenization;
pub use tokenizer::tokenising_cost;

/// The kind of checkpoint in this folder, if it holds one.
pub fn kind_in(folder: &Path) -> Option<ModelKind> {
    if encoder::is_in(folder) {
        return Some(ModelKind::Encoder);
    }
    // Opening it says what is wrong with any other.
    weights::holds_checkpoint(folder).then_some(ModelKind::Decoder)
}

/// Refuses a generator that berth cannot run, from a folder that need have only its `config.json`.
pub fn check_config(folder: &Path) -> berth_core::error::Result<()> {
    if decoder::is_causal(folder) && !encoder::has_family(folder) {
        decoder::describe(folder)?;
    }
    Ok(())
}

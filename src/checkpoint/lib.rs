//! Reads Hugging Face checkpoints and PEFT adapters into plain data. No file's code is ever run.

mod activation;
pub mod adapter;
mod change;
pub mod decoder;
pub mod encoder;
mod families;
mod formats;
mod json_file;
mod labels;
mod mapping;
mod modules;
pub mod package;
pub mod pickle;
mod rope;
mod shard;
pub mod spec;
mod stored;
mod tokenization;
mod tokenizer;
mod unclaimed;
pub mod vision;
mod weights;

use std::path::Path;

pub use activation::Activation;
use berth_core::kind::ModelKind;
pub use change::{Change, LowRank};
pub use formats::Storage;
pub use labels::Labels;
pub use mapping::mapping_faults;
pub use modules::{ModuleId, Modules, Norm, Projection, Shape};
pub use rope::Rope;
pub use shard::{Part, Shard, WeightPart};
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

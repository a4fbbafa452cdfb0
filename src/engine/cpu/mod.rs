//! Runs a spec with berth's kernels for CPUs. Weights are loaded as on any device, and then seen
//! here as plain memory, so that no thread calls libtorch between two kernels.

mod batch;
mod blocks;
mod layer;
mod memory;
mod model;
mod sequences;
mod texts;

pub use model::Model;
pub use sequences::step;
pub use texts::encode;

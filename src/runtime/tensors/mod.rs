//! Models that take tensors and return tensors, in shared batches.

mod batcher;
mod executor;
mod independence;
mod job;
mod model;
mod shared;
mod signature;
mod split;
mod synthetic;

pub use model::TensorModel;

//! The default handler: tensors in, tensors out, in shared batches.

mod batcher;
mod executor;
mod independence;
mod job;
mod signature;
mod synthetic;
mod tensor_model;

pub use tensor_model::{Context, TensorModel};

//! What stands between a request and the engine. The default handler takes tensors and returns
//! tensors, in shared batches; `generator` does the same for text.

mod batcher;
mod context;
mod executor;
mod generator;
mod independence;
mod job;
mod link;
mod signature;
mod synthetic;
mod tensor_model;

pub use context::Context;
pub use generator::{AdapterLoader, Allowance, Generator};
pub use tensor_model::TensorModel;

//! What stands between a request and the engine. The default handler takes tensors and returns
//! tensors, in shared batches. `generator` generates text, `encoder` does tasks on text, and
//! `vision` takes images. `python` runs users' own code.

mod adapters;
mod batcher;
mod context;
mod encoder;
mod executor;
mod generator;
mod inbox;
mod independence;
mod job;
mod link;
pub mod python;
mod scores;
mod signature;
mod synthetic;
mod tensor_model;
mod vision;

pub use adapters::AdapterLoader;
pub use context::{Context, Replica};
pub use encoder::EncoderModel;
pub use generator::{Allowance, Generator};
pub use tensor_model::TensorModel;
pub use vision::{Preprocessor, VisionModel};

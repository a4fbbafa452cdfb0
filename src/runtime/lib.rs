//! What stands between a request and the engine. `tensors` runs models of tensors in shared
//! batches. `generator` generates text, `speech` transcribes with it, `encoder` does tasks on texts
//! and images, and `vision` gives images to a model of tensors.
//! `python` runs users' own code.

mod adapters;
mod context;
mod encoder;
mod generator;
pub mod health;
mod inbox;
pub mod metrics;
mod order;
pub mod python;
mod schedule;
mod scores;
pub mod service;
mod speech;
mod tensors;
pub mod trace;
mod vision;

pub use adapters::AdapterLoader;
pub use context::{Context, Replica};
pub use encoder::EncoderModel;
pub use generator::{Allowance, Generator};
pub use order::Rehearsal;
pub use speech::Transcriber;
pub use tensors::TensorModel;
pub use vision::{Preprocessor, VisionModel};

//! What KServe's v2 protocol does, whether it comes over REST or gRPC.

mod infer;
mod models;
mod rest;
pub mod triton;

pub use infer::{Infer, Transport};
pub use models::{
    EXTENSIONS, Metadata, SERVER_NAME, TensorMetadata, VERSION, load, metadata, unload,
};
pub use rest::{JSON_LENGTH, infer, of_model};

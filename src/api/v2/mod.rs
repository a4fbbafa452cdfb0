//! What KServe's v2 protocol does, whether it comes over REST or gRPC.

mod infer;
mod models;

pub use infer::{Infer, Transport};
pub use models::{EXTENSIONS, Metadata, Port, SERVER_NAME, VERSION, load, metadata, unload};

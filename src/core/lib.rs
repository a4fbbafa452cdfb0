//! The plain data that every other crate shares: errors, units, tensors, requests and replies.

pub mod cache;
pub mod compression;
pub mod device;
pub mod error;
pub mod format;
pub mod generation;
pub mod generation_keys;
pub mod guidance;
pub mod image;
pub mod infer;
pub mod kind;
pub mod media;
pub mod memory;
pub mod path;
pub mod plan;
pub mod ports;
pub mod raw;
pub mod sampling;
pub mod scores;
pub mod session;
pub mod speech;
pub mod task;
pub mod tensor;
pub mod text;
pub mod units;

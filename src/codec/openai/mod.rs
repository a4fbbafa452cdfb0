//! OpenAI's API, with vLLM's additions.

pub mod audio;
pub mod batch;
pub mod errors;
pub mod generation;
pub mod responses;
pub mod tasks;

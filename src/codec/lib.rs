//! Bodies to plain data, and back.

mod adapters;
pub mod anthropic;
mod array;
pub mod audio;
mod choice;
mod csv;
mod decoded;
mod fields;
pub mod generation;
mod head;
pub mod image;
mod json;
mod json_text;
pub mod kserve;
mod lazy;
pub mod media;
mod names;
mod non_finite;
mod npy;
mod numbers;
pub mod openai;
pub mod parquet;
pub mod records;
pub mod replay;
mod reply;
pub mod sagemaker;
pub mod tasks;
pub mod tei;
mod tensors;
#[cfg(test)]
mod tests;
pub mod tgi;
pub mod vllm;
pub mod workflow;
mod write;
mod writer;

pub use adapters::{ADAPTER_HEADER, Group, named_in};
pub use decoded::{CsvHeader, Decoded, Framing, Hints, Options};
pub use fields::Fields;
pub use head::Head;
pub use json_text::parse as parse_json;
pub use lazy::Json;
pub use reply::{Encoded, Heading};
pub use tensors::{can_encode, decode, encode};
pub use write::{column_names_of, predictions};

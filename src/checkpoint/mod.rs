//! Reads Hugging Face checkpoints and PEFT adapters into plain data. No file's code is ever run.

mod activation;
pub mod adapter;
pub mod decoder;
pub mod encoder;
mod json_file;
mod labels;
mod modules;
pub mod package;
mod pickle;
mod slice;
mod tokenizer;
pub mod vision;
mod weights;

use std::{path::Path, sync::Arc};

pub use activation::Activation;
use json_file::JsonFile;
pub use labels::Labels;
pub use modules::{ModuleId, Modules, Parameters, Shape, Stored};
pub use slice::Slice;
use weights::Tensors;

use crate::{config::Models, error::Failure, tensor::Datatype};

/// Far above any published model, and small enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 4096;

/// Everything between callers' text and a model's tokens. An adapter may bring parts of its own.
#[derive(Clone)]
pub enum Kit {
    Decoder(Arc<decoder::TextKit>),
    Encoder(Arc<encoder::TaskKit>),
}

/// The kind of checkpoint in this folder, if it holds one.
pub fn kind_in(folder: &Path) -> Option<Models> {
    if encoder::is_in(folder) {
        return Some(Models::Encoder);
    }
    // Opening it says what is wrong with any other.
    weights::holds_checkpoint(folder).then_some(Models::Decoder)
}

/// A size in a `config.json`.
fn read_size(config: &JsonFile, key: &str, default: Option<usize>) -> Result<usize, Failure> {
    match default.map_or_else(|| config.required(key), |size| config.or(key, size))? {
        size @ 1..=MAX_SIZE => Ok(size),
        size => Err(config.refuse(format_args!("{key} cannot be {size}"))),
    }
}

/// The half type that the weights were saved in.
fn read_half(config: &JsonFile) -> Result<Option<Datatype>, Failure> {
    Ok(match config.get::<String>("dtype")?.or(config.get("torch_dtype")?).as_deref() {
        Some("bfloat16") => Some(Datatype::Bf16),
        Some("float16") => Some(Datatype::Fp16),
        _ => None,
    })
}

/// `other` is a key that the caller has found to ask for something else.
fn refuse_unimplemented(config: &JsonFile, other: Option<&str>) -> Result<(), Failure> {
    if let Some(key) = ["quantization_config", "quantization"].iter().find(|key| config.is_set(key))
    {
        let method = config.fields[*key].get("quant_method").and_then(|method| method.as_str());
        let method = method.unwrap_or("an unnamed method");
        return Err(config
            .refuse(format_args!("{key}: these weights are already quantised, with {method}"))
            .line("serve the checkpoint that they were made from; the same adapters fit it"));
    }
    match ["add_cross_attention", "pruned_heads"]
        .into_iter()
        .find(|key| config.is_set(key))
        .or(other)
    {
        Some(key) => Err(config
            .lack(format_args!("{key} = {} is not implemented", config.fields[key]))
            .line("serve a checkpoint without it, or a TorchScript trace")),
        None => Ok(()),
    }
}

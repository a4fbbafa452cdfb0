//! A file for each family, which turns its `config.json` into a spec and names its tensors.

mod bert;
mod distilbert;
mod family;
mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod modernbert;
mod phi3;
mod qwen2;
mod qwen3;
mod roberta;
mod sizes;

pub use family::Family;

pub const DECODERS: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    gpt2::FAMILY,
    phi3::FAMILY,
    gemma3::FAMILY,
];

pub const ENCODERS: &[Family] =
    &[bert::FAMILY, distilbert::FAMILY, roberta::FAMILY, roberta::XLM_FAMILY, modernbert::FAMILY];

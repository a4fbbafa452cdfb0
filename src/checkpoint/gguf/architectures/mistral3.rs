//! Ministral 3, and the text model of Mistral Small 3.

use berth_core::error::Result;

use super::llama;
use crate::{gguf::architecture::Architecture, json_file::JsonFile, weights::Tensors};

const GROWTH: &str = "llama_4_scaling_beta";

pub const MISTRAL3: Architecture = Architecture {
    model_type: "llama",
    keys: &[("attention.temperature_scale", GROWTH)],
    restore,
    ..Architecture::plain("mistral3")
};

fn restore(config: &mut JsonFile, tensors: &mut Tensors) -> Result<()> {
    if config.is_set(GROWTH) {
        let mut scaling = config.section(&["rope_scaling"])?;
        for key in [GROWTH, "original_max_position_embeddings"] {
            scaling.set(key, config.required::<serde_json::Value>(key)?);
        }
        config.set("rope_scaling", scaling.fields);
        config.set("model_type", "ministral3");
    }
    llama::restore(config, tensors)
}

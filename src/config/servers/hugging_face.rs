//! Values that the servers of Hugging Face checkpoints write in the same way.

use std::path::Path;

use super::entry::{Translation, WARNING, one};
use crate::values;

/// Its options are berth's own, but for those that only name what the checkpoint says itself.
pub fn quantization(method: &str) -> Translation {
    const IN_CHECKPOINTS: [&str; 7] =
        ["awq", "gptq", "marlin", "compressed-tensors", "gguf", "mxfp4", "moe_wna16"];
    match method {
        "bitsandbytes-nf4" => one("quantize", "nf4"),
        "eetq" => one("quantize", "int8"),
        "fp8" => {
            one(WARNING, "only a checkpoint that is saved in FP8 is kept in FP8; see --quantize")
        }
        _ if IN_CHECKPOINTS.iter().any(|start| method.starts_with(start)) => Ok(Vec::new()),
        _ => one("quantize", method),
    }
}

/// A path, a URL, or else a Hub id.
pub fn adapter(name: &str, place: &str) -> (&'static str, String) {
    let is_source = place.contains("://") || place.starts_with(['/', '.']);
    let scheme = if is_source || Path::new(place).exists() { "" } else { "hf://" };
    ("adapter", format!("{name}={scheme}{place}"))
}

pub fn json_output(value: &str) -> Translation {
    if values::boolean(value)? { one("log-format", "json") } else { Ok(Vec::new()) }
}

pub fn origins(list: &str) -> Translation {
    Ok(list.split(',').map(|origin| ("allow-origin", origin.to_owned())).collect())
}

//! Checkpoints that also see or hear. Their text model is served by itself.

use berth_core::error::Result;
use serde_json::Value;

use super::{family::Family, gemma3, gemma4, ministral3, mistral, qwen3_5, qwen3_5_moe};
use crate::json_file::JsonFile;

/// Each `model_type` and class, with the families that its text model may have, the usual first.
pub const WRAPPERS: &[(&str, &str, &[Family])] = &[
    ("gemma3", "Gemma3ForConditionalGeneration", &[gemma3::FAMILY]),
    ("gemma4", "Gemma4ForConditionalGeneration", &[gemma4::FAMILY]),
    ("mistral3", "Mistral3ForConditionalGeneration", &[mistral::FAMILY, ministral3::FAMILY]),
    ("qwen3_5", "Qwen3_5ForConditionalGeneration", &[qwen3_5::FAMILY]),
    ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", &[qwen3_5_moe::FAMILY]),
];

/// What the outer config decides for the text model too.
const SHARED_KEYS: [&str; 5] =
    ["dtype", "eos_token_id", "quantization_config", "tie_word_embeddings", "torch_dtype"];

/// The text model's family and config, if this is the class or the type of such a checkpoint.
pub fn text_model(name: &str, outer: &JsonFile) -> Result<Option<(&'static Family, JsonFile)>> {
    let wrapper =
        WRAPPERS.iter().find(|(model_type, class, _)| [*model_type, class].contains(&name));
    let Some((.., families)) = wrapper else { return Ok(None) };
    let mut config = JsonFile { fields: outer.required("text_config")?, ..outer.clone() };
    for key in SHARED_KEYS {
        if let Some(value) = outer.fields.get(key).filter(|value| !Value::is_null(value)) {
            config.fields.insert(key.into(), value.clone());
        }
    }
    // Older configs leave this out when it is true. A head that was saved is used in any case.
    if !outer.fields.contains_key("tie_word_embeddings") {
        config.fields.insert("tie_word_embeddings".into(), true.into());
    }
    let model_type = config.or("model_type", families[0].model_type.to_owned())?;
    let family = families.iter().find(|family| family.model_type == model_type);
    let unknown = || config.lack(format_args!("{name} around a {model_type} is not implemented"));
    Ok(Some((family.ok_or_else(unknown)?, config)))
}

//! Checkpoints that wrap a text model with others that see or hear.

use berth_core::error::Result;
use serde_json::Value;

use super::{
    family::Family, gemma3, gemma3_vision, gemma4, idefics3, llama, ministral3, mistral, qwen3_5,
    qwen3_5_moe, qwen3_vl,
};
use crate::{
    image_reader::{ImageReader, VisionFiles},
    json_file::JsonFile,
    spec::ModelSpec,
};

/// Gives the text model its tower.
pub type AddVision = fn(&VisionFiles<'_>, &mut ModelSpec) -> Result<ImageReader>;

/// Its `model_type`, its class, and the families that its text model may have, the usual first. With
/// no way to add vision, that model is served by itself.
type Wrapper = (&'static str, &'static str, &'static [Family], Option<AddVision>);

pub const WRAPPERS: &[Wrapper] = &[
    ("gemma3", "Gemma3ForConditionalGeneration", &[gemma3::FAMILY], Some(gemma3_vision::add)),
    ("gemma4", "Gemma4ForConditionalGeneration", &[gemma4::FAMILY], None),
    ("idefics3", "Idefics3ForConditionalGeneration", &[llama::FAMILY], Some(idefics3::add)),
    ("mistral3", "Mistral3ForConditionalGeneration", &[mistral::FAMILY, ministral3::FAMILY], None),
    (
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        &[qwen3_5::FAMILY],
        Some(qwen3_vl::add_to_qwen3_5),
    ),
    (
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        &[qwen3_5_moe::FAMILY],
        Some(qwen3_vl::add_to_qwen3_5),
    ),
    ("qwen3_vl", "Qwen3VLForConditionalGeneration", &[qwen3_vl::TEXT], Some(qwen3_vl::add)),
    ("smolvlm", "SmolVLMForConditionalGeneration", &[llama::FAMILY], Some(idefics3::add)),
];

fn wrapper(name: &str) -> Option<&'static Wrapper> {
    WRAPPERS.iter().find(|(model_type, class, ..)| [*model_type, class].contains(&name))
}

/// For a class or a type.
pub fn vision_of(name: &str) -> Option<AddVision> {
    wrapper(name)?.3
}

/// What the outer config decides for the text model too.
const SHARED_KEYS: [&str; 5] =
    ["dtype", "eos_token_id", "quantization_config", "tie_word_embeddings", "torch_dtype"];

/// The text model's family and config, if this is the class or the type of such a checkpoint.
pub fn text_model(name: &str, outer: &JsonFile) -> Result<Option<(&'static Family, JsonFile)>> {
    let Some((_, _, families, _)) = wrapper(name) else { return Ok(None) };
    let mut config = JsonFile { fields: outer.required("text_config")?, ..outer.clone() };
    for key in SHARED_KEYS {
        if let Some(value) = outer.fields.get(key).filter(|value| !Value::is_null(value)) {
            config.set(key, value.clone());
        }
    }
    // Older configs leave this out when it is true. A head that was saved is used in any case.
    if !outer.fields.contains_key("tie_word_embeddings") {
        config.set("tie_word_embeddings", true);
    }
    let model_type = config.or("model_type", families[0].model_type.to_owned())?;
    let family = families.iter().find(|family| family.model_type == model_type);
    let unknown = || config.lack(format_args!("{name} around a {model_type} is not implemented"));
    Ok(Some((family.ok_or_else(unknown)?, config)))
}

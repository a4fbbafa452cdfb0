//! Which of the tensors that no module has taken are harmless, and which are an error.

use berth_core::{
    error::{Error, Result, some_of},
    words::is_among,
};

use crate::{
    modules::Modules,
    spec::ModelSpec,
    unclaimed::{Saved, Unclaimed},
};

/// Older checkpoints saved these, though they follow from the config, or served only to pretrain.
const LEFT_OVER: [&str; 17] = [
    ".attn.bias",
    ".attn.masked_bias",
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    ".attention.bias",
    ".attention.masked_bias",
    // The scales of activations and of the KV cache, which berth does not round to 8 bits.
    ".activation_scale",
    ".input_scale",
    ".input_zero_point",
    ".k_scale",
    ".kv_scale",
    ".v_scale",
    "seq_relationship.weight",
    "seq_relationship.bias",
];
/// Parts that are saved beside a model's layers, and that it may be served without.
const UNUSED_PARTS: &str = "audio_tower connector embed_audio embed_vision mm_projector mtp \
    multi_modal_projector pooler vision_model vision_tower visual";

/// What lies outside the body, such as another task's head, changes no answer, and gets a warning.
pub fn report_unused(spec: &ModelSpec, tensors: &Unclaimed) -> Result<()> {
    let mut within = Vec::new();
    let mut outside = Vec::new();
    for (name, saved) in &tensors.by_name {
        let is_zero_bias =
            name.ends_with(".bias") && saved.tensor.data().iter().all(|&byte| byte == 0);
        let is_unread = spec.modules.unread.iter().any(|path| name.starts_with(path));
        if !is_zero_bias && !is_unread && !LEFT_OVER.iter().any(|ending| name.ends_with(ending)) {
            if is_in_body(spec, saved) { &mut within } else { &mut outside }.push(&saved.name);
        }
    }
    within.dedup();
    if !within.is_empty() {
        let cause = format!("its config does not use these tensors: {}", some_of(&within));
        let advice = "serve them with the config.json that they were trained with, or remove them";
        return Err(Error::bad_file(&tensors.path, cause).advise(advice));
    }
    if !outside.is_empty() {
        let path = tensors.path.display();
        tracing::warn!("{path} has tensors that its config does not use: {}", some_of(&outside));
    }
    Ok(())
}

/// For a path with no prefix.
pub fn is_unused_part(path: &str, modules: &Modules) -> bool {
    is_among(path.split('.').next().unwrap_or_default(), &[UNUSED_PARTS]) && !modules.has_part(path)
}

fn is_in_body(spec: &ModelSpec, Saved { name, .. }: &Saved) -> bool {
    let modules = &spec.modules;
    let inner = modules.strip_prefix(name);
    let path = inner.unwrap_or(name);
    // A config may ask for fewer layers than were saved.
    let layer = path.split('.').find_map(|step| step.parse::<usize>().ok());
    let is_beyond = |layer| spec.stacks().all(|stack| layer >= stack.block_count);
    if is_unused_part(path, modules) || layer.is_some_and(is_beyond) {
        return false;
    }
    inner.is_some()
        || modules.has_part(path)
        || path.rsplit_once('.').is_some_and(|(module, _)| modules.find(module).is_some())
}

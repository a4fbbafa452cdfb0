//! Fields that other servers have for generation, and berth has no use for.

use berth_core::{
    bail,
    error::Result,
    generation::Options,
    generation_keys::{self, Effect, is_empty},
    words::is_among,
};
use serde_json::Value;

use crate::Fields;

/// Hints, bookkeeping, and settings for a feature that is refused by another field.
const HARMLESS: &str = "batch_size clean_up_tokenization_spaces continuous_usage_stats \
    include_obfuscation include_reasoning media_io_kwargs mm_processor_kwargs padding prediction \
    priority prompt_cache_options prompt_cache_retention request_id return_text safety_identifier \
    spaces_between_special_tokens tool_prompt verbosity";

const OFF_WHEN_EMPTY: &str = "echo handle_long_generation kv_transfer_params logits_processors \
    prompt_embeds return_token_ids return_type stop_sequence tokenizer_encode_kwargs";

/// Zero or an empty object switches these on.
const NEVER_OFF: &str = "moderation prompt_logprobs web_search_options";

fn effect(name: &str, value: &Value) -> Option<Effect> {
    let is_in = |list| is_among(name, &[list]);
    match name {
        _ if is_in(HARMLESS) => Some(Effect::None),
        _ if is_in(OFF_WHEN_EMPTY) && is_empty(value) => Some(Effect::None),
        // TGI samples when this is set, whatever `do_sample` says.
        "typical_p" if value != 1.0 => Some(Effect::All),
        _ if is_in(OFF_WHEN_EMPTY) || is_in(NEVER_OFF) => Some(Effect::All),
        _ => generation_keys::effect(name, value),
    }
}

/// Takes them all, and refuses one that is sure to change the answer.
pub fn take(fields: &mut Fields, options: &mut Options) -> Result<()> {
    for (name, effect) in fields.take_each(effect) {
        match effect {
            Effect::None => options.switched_off.push(name),
            Effect::Sampled => options.unmet_if_sampled = Some(name),
            Effect::All => bail!("{name} is not supported"),
        }
    }
    Ok(())
}

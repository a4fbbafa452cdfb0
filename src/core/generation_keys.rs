//! The keys of transformers' `GenerationConfig` that neither a request nor a checkpoint can rely on
//! without a check. Both have them.

use serde_json::Value;

use crate::words::is_among;

/// They choose how the same tokens are computed or returned, or belong to a key that is checked.
const HARMLESS: &str = "_commit_hash _from_model_config _original_object_hash \
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind bos_token_id \
    cache_config cache_implementation compile_config continuous_batching_config \
    decoder_start_token_id disable_compile diversity_penalty early_stopping is_assistant \
    length_penalty low_memory max_cache_len max_matching_ngram_size num_assistant_tokens \
    num_assistant_tokens_schedule output_attentions output_hidden_states output_logits \
    output_scores pad_token_id prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values \
    renormalize_logits return_dict_in_generate return_legacy_cache speculation_type \
    target_lookbehind transformers_version use_cache use_mtp assistant_ensemble_weight";

/// Off when they are zero, false or empty.
const OFF_WHEN_EMPTY: &str = "bad_words_ids begin_suppress_tokens constraints dola_layers \
    encoder_no_repeat_ngram_size epsilon_cutoff eta_cutoff exponential_decay_length_penalty \
    force_words_ids forced_decoder_ids max_time min_length no_repeat_ngram_size penalty_alpha \
    sequence_bias suppress_tokens token_healing watermarking_config";

const OFF_AT_ONE: &str = "encoder_repetition_penalty guidance_scale num_beam_groups num_beams \
    num_return_sequences typical_p";

const OFF_WHEN_NULL: &str = "forced_bos_token_id forced_eos_token_id top_h";

const FOR_SAMPLING: &str = "epsilon_cutoff eta_cutoff top_h typical_p";

/// Which answers a key's value changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    None,
    Sampled,
    All,
}

pub fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}

/// `None` for any other key.
pub fn effect(key: &str, value: &Value) -> Option<Effect> {
    let is_in = |list| is_among(key, &[list]);
    let is_off = match key {
        _ if is_in(HARMLESS) => true,
        _ if is_in(OFF_WHEN_EMPTY) => is_empty(value),
        _ if is_in(OFF_AT_ONE) => value.is_null() || value.as_f64() == Some(1.0),
        _ if is_in(OFF_WHEN_NULL) => value.is_null(),
        _ => return None,
    };
    Some(match (is_off, is_in(FOR_SAMPLING)) {
        (true, _) => Effect::None,
        (false, true) => Effect::Sampled,
        (false, false) => Effect::All,
    })
}

//! A file's values under the keys of `config.json` and `generation_config.json`.

use berth_core::{error::Result, tensor::Datatype};
use serde_json::{Map, Value, json};

use super::{architectures::Architecture, tensors::floats};
use crate::{json_file::JsonFile, weights::Tensors};

/// What follows the architecture's name, and the key in transformers.
const KEYS: &[(&str, &str)] = &[
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.scale", "attention_multiplier"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("embedding_scale", "embedding_multiplier"),
    ("feed_forward_length", "intermediate_size"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("logit_scale", "logits_scaling"),
    ("residual_scale", "residual_multiplier"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
];
const SCALING_KEYS: &[(&str, &str)] = &[
    ("rope.scaling.attn_factor", "attention_factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];
/// The tensors show these, or they change no answer.
const HARMLESS: [&str; 6] = [
    "attention.value_length",
    "expert_count",
    "expert_used_count",
    "rope.dimension_count",
    "rope.scaling.finetuned",
    "vocab_size",
];
const SAMPLING_KEYS: &[(&str, &str)] = &[
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
];

fn renamed(metadata: &JsonFile, start: &str, keys: &[(&str, &str)]) -> JsonFile {
    let field = |(saved, own): &(&str, &str)| {
        Some((own.to_string(), metadata.fields.get(&format!("{start}.{saved}"))?.clone()))
    };
    JsonFile { path: metadata.path.clone(), fields: keys.iter().filter_map(field).collect() }
}

pub fn of_generation(metadata: &JsonFile) -> JsonFile {
    renamed(metadata, "general.sampling", SAMPLING_KEYS)
}

/// It takes the tensors that describe the rope.
pub fn of_model(
    metadata: &JsonFile,
    architecture: &Architecture,
    tensors: &mut Tensors,
) -> Result<JsonFile> {
    let name = architecture.name;
    let is_known = |key: &str| {
        HARMLESS.contains(&key) || KEYS.iter().chain(SCALING_KEYS).any(|known| known.0 == key)
    };
    let mut own =
        metadata.fields.keys().filter_map(|key| key.strip_prefix(name)?.strip_prefix('.'));
    if let Some(key) = own.find(|key| !is_known(key)) {
        return Err(metadata.refuse(format_args!("{name}.{key} is not implemented")));
    }

    let mut config = renamed(metadata, name, KEYS);
    config.fields.retain(|key, value| key != "sliding_window" || *value != 0);
    let layers = config.size("num_hidden_layers")?;
    let share = config.size("hidden_size")? / config.size("num_attention_heads")?;
    let turned = metadata.get::<usize>(&format!("{name}.rope.dimension_count"))?;
    let head_size = config
        .size_or("head_dim", turned.filter(|_| architecture.interleaves_heads).unwrap_or(share))?;
    let has = |part: &str| tensors.by_name.keys().any(|name| name.contains(part));
    let embedding =
        tensors.by_name.iter().find(|(name, _)| name.starts_with("model.embed_tokens."));
    let is_quantised = tensors.by_name.values().any(|tensor| tensor.datatype() == Datatype::Uint8);
    let is_bf16 = tensors.by_name.values().any(|tensor| tensor.datatype() == Datatype::Bf16);
    let has_window = config.is_set("sliding_window");
    // The file does not say that the 27B Gemmas scale their scores in their own way.
    let is_27b = [("gemma2", 46), ("gemma3", 62)].contains(&(name, layers));
    let mut derived = json!({
        "model_type": if name == "olmo2" && has_window { "olmo3" } else { architecture.model_type },
        "vocab_size": embedding.and_then(|(_, table)| table.rows()),
        "head_dim": head_size,
        "num_key_value_heads": config.size("num_attention_heads")?,
        "partial_rotary_factor": turned.unwrap_or(head_size) as f64 / head_size as f64,
        "query_pre_attn_scalar": if is_27b { share } else { head_size },
        "tie_word_embeddings": !has("lm_head."),
        "attention_bias": has("o_proj.bias"),
        "mlp_bias": has("down_proj.bias"),
        "layer_types": layer_types(&mut config, layers),
        // Gemma's activations outgrow FP16.
        "dtype": if is_bf16 || architecture.raises_norms { "bfloat16" } else { "float16" },
        "quantization_config": is_quantised.then(|| json!({"quant_method": "gguf"})),
    });
    derived["rope_scaling"] = scaling(renamed(metadata, name, SCALING_KEYS).fields, tensors);
    Ok(config.with_defaults(derived))
}

/// Null leaves them to the family.
fn layer_types(config: &mut JsonFile, layers: usize) -> Value {
    let kind = |is_sliding: bool| if is_sliding { "sliding_attention" } else { "full_attention" };
    if let Some(Value::Array(flags)) = config.fields.get("sliding_window_pattern") {
        let kinds = flags.iter().map(|flag| kind(*flag == true)).collect();
        config.fields.remove("sliding_window_pattern");
        return kinds;
    }
    if config.is_set("sliding_window") {
        Value::Null
    } else {
        vec![kind(false); layers.min(1 << 16)].into()
    }
}

/// Llama 3's and Phi's are saved as what each frequency is divided by.
fn scaling(mut scaling: Map<String, Value>, tensors: &mut Tensors) -> Value {
    let mut take = |name: &str| {
        tensors.by_name.remove(&format!("model.{name}.weight")).map(|tensor| floats(&tensor))
    };
    if scaling.get("rope_type").is_some_and(|kind| kind == "none") {
        scaling.clear();
    }
    if let Some(divisors) = take("rope_freqs") {
        return json!({"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors, "attention_factor": 1});
    }
    if let (Some(short), Some(long)) = (take("rope_factors_short"), take("rope_factors_long")) {
        scaling.insert("rope_type".into(), "longrope".into());
        scaling.insert("short_factor".into(), short.into());
        scaling.insert("long_factor".into(), long.into());
    }
    scaling.into()
}

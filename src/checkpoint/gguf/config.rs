//! A file's values under the keys of `config.json` and `generation_config.json`.

use berth_core::{error::Result, tensor::Datatype};
use serde_json::{Map, Value, json};

use super::{
    architecture::{Architecture, Names},
    tensors::floats,
};
use crate::{json_file::JsonFile, weights::Tensors};

/// What follows the architecture's name, and the key in transformers.
const KEYS: Names = &[
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
];
const SCALING_KEYS: Names = &[
    ("rope.scaling.attn_factor", "attention_factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_log_multiplier", "mscale_all_dim"),
    ("rope.scaling.yarn_truncate", "truncate"),
];
/// The tensors show these, or they change no answer.
const HARMLESS: [&str; 7] = [
    "attention.value_length",
    "expert_count",
    "expert_feed_forward_length",
    "expert_used_count",
    "rope.dimension_count",
    "rope.scaling.finetuned",
    "vocab_size",
];
const SAMPLING_KEYS: Names = &[
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
];

fn renamed(metadata: &JsonFile, start: &str, keys: Names) -> JsonFile {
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
        let mut all = [KEYS, SCALING_KEYS, architecture.keys].into_iter().flatten();
        HARMLESS.contains(&key) || all.any(|known| known.0 == key)
    };
    let mut own =
        metadata.fields.keys().filter_map(|key| key.strip_prefix(name)?.strip_prefix('.'));
    if let Some(key) = own.find(|key| !is_known(key)) {
        return Err(metadata.refuse(format_args!("{name}.{key} is not implemented")));
    }

    let mut config = renamed(metadata, name, KEYS);
    config.fields.extend(renamed(metadata, name, architecture.keys).fields);
    config.fields.retain(|key, value| key != "sliding_window" || *value != 0);
    let layers = config.size("num_hidden_layers")?;
    let heads = config.size("num_attention_heads")?;
    let queries = tensors.rows_of("blk.0.attn_q.").unwrap_or(config.size("hidden_size")?);
    let head_size = config.size_or("head_dim", queries / heads)?;
    let turned = metadata.or(&format!("{name}.rope.dimension_count"), head_size)?;
    let has_type = |datatype| tensors.by_name.values().any(|tensor| tensor.datatype() == datatype);
    let mut derived = json!({
        "model_type": architecture.model_type,
        "vocab_size": tensors.rows_of("token_embd."),
        "head_dim": head_size,
        "num_key_value_heads": heads,
        "partial_rotary_factor": turned as f64 / head_size as f64,
        "tie_word_embeddings": !tensors.has_any("output."),
        "attention_bias": tensors.has_any("blk.0.attn_output.bias"),
        "mlp_bias": tensors.has_any("blk.0.ffn_down.bias"),
        "layer_types": layer_types(&mut config, layers),
        "dtype": if has_type(Datatype::Bf16) { "bfloat16" } else { "float16" },
        "quantization_config": has_type(Datatype::Uint8).then(|| json!({"quant_method": "gguf"})),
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
        tensors.by_name.remove(&format!("{name}.weight")).map(|tensor| floats(&tensor))
    };
    if scaling.get("rope_type").is_some_and(|kind| kind == "none") {
        scaling.clear();
    }
    if scaling.contains_key("mscale_all_dim") {
        // The file leaves it out, and llama.cpp takes it to be this.
        scaling.insert("mscale".into(), 1.into());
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

//! A file for each family, which turns its `config.json` into a spec and names its tensors.

mod bart;
mod bert;
mod bloom;
mod clip;
mod deberta_v2;
mod dinov2;
mod distilbert;
mod family;
mod gemma2;
mod gemma3;
mod gemma3_vision;
mod gemma4;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod granite_moe;
mod gte;
mod idefics3;
mod llama;
mod marian;
mod ministral3;
mod mistral;
mod mixtral;
mod mixture;
mod modernbert;
mod mpnet;
pub mod multimodal;
mod nomic_bert;
mod olmo2;
mod olmo3;
mod patches;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_vl;
mod roberta;
mod rotary_bert;
mod seq2seq;
mod siglip;
mod sizes;
mod smollm3;
mod t5;
mod transformer;
mod vit;
mod whisper;

pub use family::Family;

pub const DECODERS: &[Family] = &[
    bart::FAMILY,
    bloom::FAMILY,
    gemma2::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gpt2::FAMILY,
    gpt_neox::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    granite_moe::FAMILY,
    llama::FAMILY,
    marian::FAMILY,
    ministral3::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    olmo2::FAMILY,
    olmo3::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_moe::FAMILY,
    smollm3::FAMILY,
    t5::FAMILY,
    whisper::FAMILY,
];

pub const ENCODERS: &[Family] = &[
    bert::FAMILY,
    clip::FAMILY,
    deberta_v2::FAMILY,
    dinov2::FAMILY,
    distilbert::FAMILY,
    gte::FAMILY,
    modernbert::FAMILY,
    mpnet::FAMILY,
    nomic_bert::FAMILY,
    roberta::FAMILY,
    roberta::XLM_FAMILY,
    siglip::FAMILY,
    vit::FAMILY,
];

/// These began as code in their checkpoints, which still name it. transformers now has its own.
pub const PORTED: &[&str] = &[gte::FAMILY.model_type, nomic_bert::FAMILY.model_type];

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{json_file::JsonFile, spec::ModelSpec};

    /// Three layers of four heads in a width of 8, unless `fields` says otherwise.
    pub fn tiny_config(fields: Value) -> JsonFile {
        let fields = serde_json::from_value(fields).unwrap();
        JsonFile { path: "config.json".into(), fields }.with_defaults(json!({
            "vocab_size": 10, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 3,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 100,
        }))
    }

    pub fn spec_of(model_type: &str, config: &JsonFile) -> ModelSpec {
        let family = DECODERS.iter().chain(ENCODERS).find(|known| known.model_type == model_type);
        family.unwrap().spec(config).unwrap()
    }

    #[test]
    fn a_config_gives_its_familys_sizes_defaults_and_windows() {
        const ALL: usize = usize::MAX;
        let late =
            json!({"use_sliding_window": true, "sliding_window": 16, "max_window_layers": 2});
        let thirds = json!({"sliding_window": 16, "sliding_window_pattern": 3});
        for (family, fields, kv_heads, head_size, is_tied, seen_before) in [
            ("llama", json!({}), 2, 2, false, [ALL; 3]),
            ("mistral", json!({}), 2, 2, false, [4095; 3]),
            ("mistral", json!({"sliding_window": null}), 2, 2, false, [ALL; 3]),
            ("qwen3", late, 2, 128, false, [ALL, ALL, 15]),
            ("gemma3_text", thirds, 2, 256, true, [15, 15, ALL]),
            ("modernbert", json!({"local_attention": 16}), 4, 2, true, [ALL, 8, 8]),
        ] {
            let spec = spec_of(family, &tiny_config(fields));
            let sizes = [spec.vocabulary(), spec.hidden(), spec.max_length];
            assert_eq!(sizes, [10, 8, 100], "{family}");
            assert_eq!(spec.modules.is_tied, is_tied, "{family}");
            let widths = [4 * head_size, kv_heads * head_size, kv_heads * head_size];
            assert_eq!(spec.attentions().next().unwrap().qkv.widths, widths, "{family}");
            let windows = spec.attentions().map(|attention| attention.window.before);
            assert_eq!(Vec::from_iter(windows), seen_before, "{family}");
        }
    }

    /// By hand from transformers' `modeling_rope_utils`, for two pairs and a base of 100.
    #[test]
    fn rope_scalings_follow_transformers() {
        let dynamic = json!({"rope_type": "dynamic", "factor": 2});
        let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4});
        let longrope = json!({
            "rope_type": "longrope", "original_max_position_embeddings": 10,
            "short_factor": [1, 2], "long_factor": [4, 5],
        });
        for (scaling, length, frequencies, amplitude) in [
            (json!(null), 1, [1.0, 0.1], 1.0),
            (json!({"type": "linear", "factor": 4}), 1, [0.25, 0.025], 1.0),
            (dynamic.clone(), 100, [1.0, 0.1], 1.0),
            // The base becomes 100 * (2 * 150 / 100 - 1)².
            (dynamic, 150, [1.0, 0.05], 1.0),
            // The second is smoothed by (100 / 62.83 - 1) / 3.
            (llama3, 1, [1.0, 0.029_753_5], 1.0),
            // The ramp goes from pair 0 to pair 2, and the amplitude is 1 + ln(4) / 10.
            (json!({"rope_type": "yarn", "factor": 4}), 1, [1.0, 0.0625], 1.138_629_4),
            (longrope.clone(), 10, [1.0, 0.05], 2_f32.sqrt()),
            (longrope, 11, [0.25, 0.02], 2_f32.sqrt()),
        ] {
            let fields = json!({"head_dim": 4, "rope_theta": 100, "rope_scaling": scaling});
            let rope = spec_of("llama", &tiny_config(fields)).stack.ropes.remove(0);
            let found = rope.frequencies(length);
            let errors: [f32; 3] =
                [found[0] - frequencies[0], found[1] - frequencies[1], rope.amplitude - amplitude];
            assert!(errors.iter().all(|error| error.abs() < 1e-6), "{scaling}: {errors:?}");
        }
    }
}

//! Gemma 3: Gemma 2 with norms on its heads in place of caps, and sliding layers whose rope is their
//! own. EmbeddingGemma is the same, with tokens that see both ways.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    gemma2,
    sizes::{is_sliding_or, sliding_window, soft_cap},
};
use crate::{
    json_file::JsonFile,
    modules::Norm,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    tokenizer: Style::Usually(Class::Gemma),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &gemma2::with_defaults(config)
        .with_defaults(json!({"vocab_size": 262_208, "max_position_embeddings": 131_072}));
    let model = gemma2::read(config, Norm::RmsPlusOne)?;
    let theta = config.or("rope_theta", 1e6)?;
    let full = Rope::scaled_layer_parameters(config, "full_attention", theta)?;
    let local_theta = config.positive_or("rope_local_base_freq", 1e4)?;
    let sliding = Rope::layer_parameters(config, "sliding_attention", local_theta)?;
    let rope = |parameters| Rope::of_whole_heads(config, parameters, model.sizes.head_size);
    let period = config.size_or("sliding_window_pattern", 6)?;
    let (full_window, near_window) = if config.or("use_bidirectional_attention", false)? {
        let radius = config.size_or("sliding_window", 4096)? / 2;
        (Window::ALL, Window { before: radius, after: radius })
    } else {
        (Window::CAUSAL, sliding_window(config)?)
    };

    let mut spec = model.spec(vec![rope(&full)?, rope(&sliding)?], |layer, index| {
        let is_sliding = is_sliding_or(config, index, period)?;
        let attention = AttentionSpec {
            norms: model.qk_norms(layer),
            rope: Some(usize::from(is_sliding)),
            scale: gemma2::scale(config)?,
            window: if is_sliding { near_window } else { full_window },
            ..model.attention(layer)
        };
        let mlp = model.mlp(layer);
        Ok(gemma2::block(&model, layer, attention, mlp))
    })?;
    spec.stack.input.scale = Some((model.sizes.hidden as f64).sqrt());
    spec.logits.soft_cap = soft_cap(config, "final_logit_softcapping", None)?;
    Ok(spec)
}

//! SmolLM3: Llama with no rope in some of its layers.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, llama::Llama, sizes::is_sliding};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    class: "SmolLM3ForCausalLM",
    tokenizer: Style::Usually(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let config = &config.with_defaults(
        json!({"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true}),
    );
    let model = Llama::with_biases(config)?;
    let listed = config.get::<Vec<u8>>("no_rope_layers")?;
    let period = config.size_or("no_rope_layer_interval", 4)?;
    let may_slide = config.or("use_sliding_window", false)?;
    model.spec(vec![Rope::read(config, model.sizes.head_size)?], |layer, index| {
        // Despite its name, the list has a 1 for each layer that has a rope.
        let has_rope = match listed.as_ref().map(|listed| listed.get(index)) {
            Some(Some(&flag)) => flag != 0,
            Some(None) => {
                return Err(
                    config.refuse(format_args!("no_rope_layers has nothing for layer {index}"))
                );
            }
            None => !(index + 1).is_multiple_of(period),
        };
        let is_sliding = is_sliding(config, index)?.unwrap_or(may_slide && !has_rope);
        let attention = AttentionSpec {
            rope: has_rope.then_some(0),
            window: Window::sliding(config.get("sliding_window")?.filter(|_| is_sliding)),
            ..model.attention(layer)
        };
        Ok(model.dense_block(layer, attention))
    })
}

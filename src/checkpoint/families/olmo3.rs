//! OLMo 3: OLMo 2 with a window in three layers of four, whose rope is not scaled.

use berth_core::error::Result;

use super::{
    family::Family,
    olmo2,
    sizes::{is_sliding_or, sliding_window},
};
use crate::{
    json_file::JsonFile,
    rope::Rope,
    spec::{AttentionSpec, ModelSpec, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "olmo3",
    class: "Olmo3ForCausalLM",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

const THETA: f64 = 5e5;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let model = olmo2::read(config)?;
    let theta = config.or("rope_theta", THETA)?;
    let full = Rope::scaled_layer_parameters(config, "full_attention", theta)?;
    // As in transformers, an older config's rope_theta is only for the full layers.
    let sliding = Rope::layer_parameters(config, "sliding_attention", THETA)?;
    let rope = |parameters| Rope::of_whole_heads(config, parameters, model.sizes.head_size);
    model.spec(vec![rope(&full)?, rope(&sliding)?], |layer, index| {
        let is_sliding = is_sliding_or(config, index, 4)?;
        let attention = AttentionSpec {
            rope: Some(usize::from(is_sliding)),
            window: if is_sliding { sliding_window(config)? } else { Window::CAUSAL },
            ..model.attention(layer)
        };
        Ok(olmo2::block(&model, layer, attention))
    })
}

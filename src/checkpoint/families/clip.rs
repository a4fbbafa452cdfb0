//! CLIP: one stack for texts and one for images, whose vectors can be compared. SigLIP starts from it.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    patches::{self, Vision},
    sizes::{SizeKeys, Sizes},
    transformer::Transformer,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::Modules,
    spec::{Contrast, Head, HeadSpec, ModelSpec, Pooling, Stack, Stage, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family =
    Family { model_type: "clip", class: "CLIP", tokenizer: Style::Usually(Class::Clip), describe };

/// What the first configs had for every model's end token, which was in fact the last of all.
const WRONG_END_ID: u32 = 2;

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_other("architectures", vec!["CLIPModel".to_owned()])?;
    let text = config.section(&["text_config_dict", "text_config"])?.with_defaults(json!({
        "vocab_size": 49408,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "max_position_embeddings": 77,
        "hidden_act": "quick_gelu",
    }));
    let mut spec = text_model(&text, Window::CAUSAL)?;
    let end_id = match text.or("eos_token_id", 49407)? {
        WRONG_END_ID => spec.vocabulary() as u32 - 1,
        id => id,
    };
    let sight = config.section(&["vision_config_dict", "vision_config"])?;
    let vision =
        Vision::read(&sight.with_defaults(json!({"patch_size": 32, "hidden_act": "quick_gelu"})))?;
    let hidden = vision.model.sizes.hidden;
    let mut stack = stack(&vision.model, &mut spec.modules, "vision_model", Window::ALL);
    let scope = &mut spec.modules.under("vision_model.");
    let positions =
        scope.embedding("embeddings.position_embedding", 1 + vision.side.pow(2), hidden);
    let mut patches = vision.patches(scope, "embeddings.patch_embedding", false, positions);
    patches.class_token = Some(scope.vector("embeddings.class_embedding", hidden));
    stack.input.norm = Some(vision.model.norm(scope, "pre_layrnorm"));
    stack.final_norm = Some(vision.model.norm(scope, "post_layernorm"));
    spec.tower = Some(patches::tower(patches, stack));

    let width = config.size_or("projection_dim", 512)?;
    let scope = &mut spec.modules.under("");
    let mut projection = |name, inputs| {
        vec![Stage::Linear(scope.linear(name, inputs, width, false), Activation::Identity)]
    };
    let of_text = HeadSpec::pooled(
        Head::Pooled,
        &[Pooling::LastToken],
        projection("text_projection", spec.stack.hidden),
    );
    spec.heads = vec![
        HeadSpec { end_id: Some(end_id), ..of_text },
        HeadSpec::pooled(Head::Image, &[Pooling::Cls], projection("visual_projection", hidden)),
    ];
    spec.contrast =
        Some(Contrast { scale: scope.vector("logit_scale", 1), bias: None, pads_texts: false });
    Ok(spec)
}

/// With no head. The config has its family's defaults.
pub fn text_model(config: &JsonFile, window: Window) -> Result<ModelSpec> {
    let model = Transformer::read(config, &SizeKeys::BERT)?;
    let Sizes { vocabulary, hidden, positions, .. } = model.sizes;
    let mut modules =
        Modules::new(&[], "text_model.embeddings.token_embedding", vocabulary, hidden);
    let mut stack = stack(&model, &mut modules, "text_model", window);
    let scope = &mut modules.under("text_model.");
    stack.input.positions =
        Some(scope.embedding("embeddings.position_embedding", positions, hidden));
    stack.final_norm = Some(model.norm(scope, "final_layer_norm"));
    Ok(ModelSpec { stack, ..ModelSpec::new(modules, Vec::new(), positions) })
}

/// Its blocks alone.
pub fn stack(model: &Transformer, modules: &mut Modules, path: &str, window: Window) -> Stack {
    let blocks = (0..model.sizes.layers).map(|index| {
        let layer = &mut modules.under(format!("{path}.encoder.layers.{index}."));
        let attention = model.attention(layer, ["self_attn", "out_proj"], window);
        let mlp = model.mlp(layer, ["mlp.fc1", "mlp.fc2"]);
        vec![model.branch(layer, "layer_norm1", attention), model.branch(layer, "layer_norm2", mlp)]
    });
    Stack::new(model.sizes.hidden, blocks.collect())
}

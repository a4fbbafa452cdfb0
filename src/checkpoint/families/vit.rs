//! ViT, and the parts of it that DINOv2 starts from.

use berth_core::error::Result;
use serde_json::json;

use super::{
    family::Family,
    patches::{self, Vision},
    sizes::Sizes,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Modules, Scope},
    spec::{Branch, Head, HeadSpec, Interpolation, ModelSpec, Pooling, Stack, Stage, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family =
    Family { model_type: "vit", class: "ViT", tokenizer: Style::Always(Class::Plain), describe };

/// Files keep the names of transformers 4, and so do the adapters that it made.
const ALIASES: &[(&str, &str)] = &[
    ("encoder.layer.", "layers."),
    ("attention.attention.query", "attention.q_proj"),
    ("attention.attention.key", "attention.k_proj"),
    ("attention.attention.value", "attention.v_proj"),
    ("attention.output.dense", "attention.o_proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
    ("mlp.weights_out", "mlp.down_proj"),
    (".lambda1", ".weight"),
    ("position_embeddings", "positions.weight"),
];

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let vision = read(&config.with_defaults(json!({"layer_norm_eps": 1e-12})))?;
    let model = &vision.model;
    let Sizes { hidden, head_size, .. } = model.sizes;
    config.refuse_other("head_dim", head_size)?;
    let mut spec = spec(&vision, None, |layer| {
        let attention = model.attention(layer, ["attention", "o_proj"], Window::ALL);
        let mlp = model.mlp(layer, ["mlp.fc1", "mlp.fc2"]);
        vec![
            model.branch(layer, "layernorm_before", attention),
            model.branch(layer, "layernorm_after", mlp),
        ]
    });
    let mut head = spec.modules.optional();
    let classifier =
        Stage::Linear(head.classifier("classifier", hidden, true), Activation::Identity);
    let pooler = Stage::Linear(
        head.linear("pooler.dense", hidden, config.size_or("pooler_output_size", hidden)?, true),
        Activation::read(config, "pooler_act", Activation::Tanh)?,
    );
    spec.heads.push(HeadSpec::pooled(Head::Sequence, &[Pooling::Cls], vec![classifier]));
    spec.heads.push(HeadSpec::pooled(Head::Pooled, &[Pooling::Cls], vec![pooler]));
    Ok(spec)
}

pub fn read(config: &JsonFile) -> Result<Vision> {
    let mut vision = Vision::read(config)?;
    vision.model.biases = [config.or("qkv_bias", true)?; 3];
    Ok(vision)
}

/// With its embeddings around these blocks. An image's vector is the state of its class token.
pub fn spec(
    vision: &Vision,
    interpolation: Option<Interpolation>,
    block: impl Fn(&mut Scope<'_>) -> Vec<Branch>,
) -> ModelSpec {
    let Sizes { hidden, layers, .. } = vision.model.sizes;
    let rows = 1 + vision.side * vision.side;
    let mut modules = Modules::new(&["vit.", "dinov2."], "embeddings.positions", rows, hidden);
    let positions = modules.embedding;
    modules.all[positions].is_reshaped = true;
    modules.aliases = ALIASES;
    modules.unread.push("embeddings.mask_token".into());
    let scope = &mut modules.under("embeddings.");
    let mut patches = vision.patches(scope, "patch_embeddings.projection", true, positions);
    patches.class_token = Some(scope.vector("cls_token", hidden));
    patches.interpolation = interpolation;
    let blocks = (0..layers).map(|index| block(&mut modules.under(format!("layers.{index}."))));
    let mut stack = Stack::new(hidden, blocks.collect());
    stack.final_norm = Some(vision.model.norm(&mut modules.under(""), "layernorm"));
    ModelSpec {
        tower: Some(patches::tower(patches, stack)),
        heads: vec![HeadSpec::pooled(Head::Image, &[Pooling::Cls], Vec::new())],
        ..ModelSpec::new(modules, Vec::new(), rows)
    }
}

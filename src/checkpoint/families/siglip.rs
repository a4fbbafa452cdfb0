//! SigLIP: CLIP with texts that see both ways, and a learned query in place of a class token. Gemma 3
//! and Idefics3 see through its tower.

use berth_core::error::Result;
use serde_json::json;

use super::{
    clip,
    family::Family,
    patches::{self, Vision},
    sizes::Sizes,
};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Modules, Scope},
    spec::{AttentionPool, Contrast, Head, HeadSpec, ModelSpec, Pooling, Stage, Tower, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "siglip",
    class: "Siglip",
    tokenizer: Style::Usually(Class::Siglip),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    config.refuse_other("architectures", vec!["SiglipModel".to_owned()])?;
    let text = with_defaults(&config.section(&["text_config"])?).with_defaults(json!({
        "vocab_size": 32000,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 64,
    }));
    let mut spec = clip::text_model(&text, Window::ALL)?;
    let hidden = spec.hidden();
    let modules = &mut spec.modules;
    modules.aliases = &[("in_proj_weight", "in_proj.weight"), ("in_proj_bias", "in_proj.bias")];
    modules.saved_as_one = &[("in_proj", &["q_proj", "k_proj", "v_proj"])];
    let width = text.size_or("projection_size", hidden)?;
    let projection = modules.under("").linear("text_model.head", hidden, width, true);

    let sight = config.section(&["vision_config"])?;
    sight.refuse_other("vision_use_head", true)?;
    let vision = read(&sight)?;
    if vision.model.sizes.hidden != width {
        return Err(config.refuse("the vectors of its texts and of its images differ in width"));
    }
    spec.tower = Some(tower(&vision, modules, "vision_model"));
    spec.heads = vec![
        HeadSpec::pooled(
            Head::Pooled,
            &[Pooling::LastToken],
            vec![Stage::Linear(projection, Activation::Identity)],
        ),
        HeadSpec::new(Head::Image, pooling_head(&vision, &mut modules.under("vision_model.head."))),
    ];
    let scope = &mut modules.under("");
    spec.contrast = Some(Contrast {
        scale: scope.vector("logit_scale", 1),
        bias: Some(scope.vector("logit_bias", 1)),
        pads_texts: true,
    });
    Ok(spec)
}

fn with_defaults(config: &JsonFile) -> JsonFile {
    config.with_defaults(json!({"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}))
}

pub fn read(config: &JsonFile) -> Result<Vision> {
    Vision::read(&with_defaults(config))
}

pub fn tower(vision: &Vision, modules: &mut Modules, path: &str) -> Tower {
    let hidden = vision.model.sizes.hidden;
    let mut stack = clip::stack(&vision.model, modules, path, Window::ALL);
    let scope = &mut modules.under(format!("{path}."));
    stack.final_norm = Some(vision.model.norm(scope, "post_layernorm"));
    let positions = scope.embedding("embeddings.position_embedding", vision.side.pow(2), hidden);
    patches::tower(vision.patches(scope, "embeddings.patch_embedding", true, positions), stack)
}

fn pooling_head(Vision { model, .. }: &Vision, scope: &mut Scope<'_>) -> Vec<Stage> {
    let Sizes { hidden, intermediate, heads, .. } = model.sizes;
    let [q, k, v, output] = ["q", "k", "v", "out"]
        .map(|name| scope.linear(&format!("attention.{name}_proj"), hidden, hidden, true));
    let probe = scope.vector("probe", hidden);
    vec![
        Stage::AttentionPool(AttentionPool { probe, qkv: [q, k, v], heads, output }),
        Stage::Mlp {
            norm: model.norm(scope, "layernorm"),
            input: scope.linear("mlp.fc1", hidden, intermediate, true),
            activation: model.activation,
            output: scope.linear("mlp.fc2", intermediate, hidden, true),
        },
    ]
}

//! DINOv2: ViT with a learned scale on each branch, for images of any size.

use berth_core::error::Result;
use serde_json::json;

use super::{family::Family, sizes::Sizes, vit};
use crate::{
    activation::Activation,
    json_file::JsonFile,
    modules::{Norm, Scope},
    spec::{Head, HeadSpec, Interpolation, MlpSpec, ModelSpec, Pooling, Stage, Window},
    tokenizer::{Class, Style},
};

pub const FAMILY: Family = Family {
    model_type: "dinov2",
    class: "Dinov2",
    tokenizer: Style::Always(Class::Plain),
    describe,
};

fn describe(config: &JsonFile) -> Result<ModelSpec> {
    let mut config = config.with_defaults(json!({"layer_norm_eps": 1e-6, "patch_size": 14}));
    let width =
        config.size_or("hidden_size", 768)? as f64 * config.positive_or("mlp_ratio", 4.0)?;
    config.set("intermediate_size", width as usize);
    let is_gated = config.or("use_swiglu_ffn", false)?;
    let vision = vit::read(&config)?;
    let model = &vision.model;
    let hidden = model.sizes.hidden;
    let mut spec = vit::spec(&vision, Some(Interpolation::Bicubic), |layer| {
        let attention = model.attention(layer, ["attention", "o_proj"], Window::ALL);
        let mlp = if is_gated {
            swiglu(layer, model.sizes)
        } else {
            model.mlp(layer, ["mlp.fc1", "mlp.fc2"])
        };
        let mut block =
            vec![model.branch(layer, "norm1", attention), model.branch(layer, "norm2", mlp)];
        for (branch, name) in block.iter_mut().zip(["layer_scale1", "layer_scale2"]) {
            branch.norms.output = Some(layer.norm(name, hidden, Norm::Scale, false));
        }
        block
    });
    spec.modules.saved_as_one = &[("mlp.weights_in", &["mlp.gate_proj", "mlp.up_proj"])];
    let classifier = spec.modules.optional().classifier("classifier", 2 * hidden, true);
    let stages = vec![Stage::Linear(classifier, Activation::Identity)];
    spec.heads.push(HeadSpec::pooled(Head::Sequence, &[Pooling::Cls, Pooling::PatchMean], stages));
    spec.heads.push(HeadSpec::pooled(Head::Pooled, &[Pooling::Cls], Vec::new()));
    Ok(spec)
}

fn swiglu(layer: &mut Scope<'_>, Sizes { hidden, intermediate, .. }: Sizes) -> MlpSpec {
    let width = (intermediate * 2 / 3).next_multiple_of(8);
    let input = layer.separate(&[("mlp.gate_proj", width), ("mlp.up_proj", width)], hidden, true);
    MlpSpec::new(input, Activation::Silu, layer.linear("mlp.down_proj", width, hidden, true))
}

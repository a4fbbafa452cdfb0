//! How Gemma 3 sees: SigLIP's patches of one square image, averaged down to a few tokens.

use berth_core::{error::Result, image::Resize};
use serde_json::json;

use super::siglip;
use crate::{
    activation::Activation,
    image_reader::{ImagePlan, ImageReader, VisionFiles},
    modules::Norm,
    spec::{Connector, ModelSpec, Stage, Tower},
    vision::read_steps,
};

pub fn add(files: &VisionFiles<'_>, spec: &mut ModelSpec) -> Result<ImageReader> {
    let VisionFiles { config, processor, .. } = files;
    processor.refuse_set(&["do_pan_and_scan"])?;
    let sight = config.section(&["vision_config"])?;
    let vision = siglip::read(&sight)?;
    let count = config.size_or("mm_tokens_per_image", 256)?;
    let merged = vision.side / count.isqrt();
    if merged == 0 || (vision.side / merged).pow(2) != count {
        return Err(config.refuse(format_args!("mm_tokens_per_image cannot be {count}")));
    }
    let hidden = vision.model.sizes.hidden;
    let modules = &mut spec.modules;
    modules.aliases = &[
        ("vision_tower.vision_model.", "vision_tower."),
        ("mm_input_projection_weight", "mm_input_projection.weight"),
    ];
    modules.unread.push("vision_tower.head.".into());
    let tower = siglip::tower(&vision, modules, "vision_tower");
    let mut scope = modules.under("multi_modal_projector.");
    scope.is_transposed = true;
    let norm = Norm::RmsPlusOne(sight.epsilon_or("layer_norm_eps", 1e-6)?);
    let stages = vec![
        Stage::Norm(scope.norm("mm_soft_emb_norm", hidden, norm, false)),
        Stage::Linear(
            scope.linear("mm_input_projection", hidden, spec.stack.hidden, false),
            Activation::Identity,
        ),
    ];
    let connector =
        Connector { merged, averages: true, stages, taps: Vec::new(), is_bidirectional: true };
    spec.tower = Some(Tower { max_length: count, connector: Some(connector), ..tower });

    let half = [0.5; 3];
    let defaults = json!({"size": 224, "image_mean": half, "image_std": half});
    let settings = read_steps(processor.with_defaults(defaults))?;
    let side = vision.model.sizes.positions;
    if settings.resize != Some(Resize::Exact(side, side)) {
        return Err(processor.refuse(format_args!("size must be the tower's, {side} by {side}")));
    }
    let (token, soft) = files.token(&["image_token_index", "image_token_id"], 262_144)?;
    let (_, marker) = files.token(&["boi_token_index", "boi_token_id"], 255_999)?;
    let (_, end) = files.token(&["eoi_token_index", "eoi_token_id"], 256_000)?;
    let text = format!("\n\n{marker}{}{end}\n\n", soft.repeat(count));
    let plan = move |_| Ok(ImagePlan { sizes: vec![[side; 2]], tile: None, text: text.clone() });
    Ok(ImageReader { settings, marker, token, wants_parts: false, plan: Box::new(plan) })
}

//! How Qwen3-VL and Qwen3.5 see: an image keeps its shape, and each token has a row and a column.

use berth_core::{bail, error::Result};
use serde_json::json;

use super::{
    family::Family,
    patches::{self, Vision},
    qwen3,
};
use crate::{
    activation::Activation,
    image_reader::{ImagePlan, ImageReader, Size, VisionFiles},
    json_file::JsonFile,
    modules::{ModuleId, Modules},
    rope::Rope,
    spec::{
        AttentionSpec, Connector, Interpolation, ModelSpec, Patches, Stack, Stage, Tower, Window,
    },
    vision::{CLIP_MEAN, CLIP_STD, read_levels},
};

pub const TEXT: Family = Family {
    model_type: "qwen3_vl_text",
    class: "Qwen3VLForConditionalGeneration",
    describe: |config| (qwen3::FAMILY.describe)(&config.with_defaults(json!({"rope_theta": 5e5}))),
    ..qwen3::FAMILY
};

const MAX_ASPECT_RATIO: usize = 200;

pub fn add(files: &VisionFiles<'_>, spec: &mut ModelSpec) -> Result<ImageReader> {
    let taps = files
        .config
        .section(&["vision_config"])?
        .or("deepstack_visual_indexes", vec![8, 16, 24])?;
    add_with(files, spec, &taps, [24, 20, 20])
}

pub fn add_to_qwen3_5(files: &VisionFiles<'_>, spec: &mut ModelSpec) -> Result<ImageReader> {
    add_with(files, spec, &[], [11, 11, 10])
}

/// `section` is the family's usual `mrope_section`.
fn add_with(
    files: &VisionFiles<'_>,
    spec: &mut ModelSpec,
    taps: &[usize],
    section: [usize; 3],
) -> Result<ImageReader> {
    let sight = files.config.section(&["vision_config"])?;
    let vision = read(&sight)?;
    let model = &vision.model;
    let is_within = taps.last().is_none_or(|&last| last < model.sizes.layers);
    if !is_within || !taps.is_sorted_by(|a, b| a < b) || taps.len() > spec.stack.block_count {
        return Err(sight.refuse(format_args!("deepstack_visual_indexes cannot be {taps:?}")));
    }
    let [_, rows, columns] = Rope::parameters(files.text_config)?.or("mrope_section", section)?;
    spec.stack.ropes[0].interleave_axes(rows, columns);

    let merged = sight.size_or("spatial_merge_size", 2)?.min(vision.side);
    let widths = [model.sizes.hidden * merged * merged, spec.hidden()];
    let modules = &mut spec.modules;
    let mut tower = tower(&vision, &sight, modules)?;
    tower.stack.final_norm = Some(model.norm(&mut modules.under(""), "visual.merger.norm"));
    let tap = |(index, block): (usize, &usize)| {
        let path = format!("visual.deepstack_merger_list.{index}.");
        let norm = modules.under(&path).norm("norm", widths[0], model.norm, true);
        (block + 1, merger(modules, &path, Some(norm), widths))
    };
    let taps = taps.iter().enumerate().map(tap).collect();
    let stages = merger(modules, "visual.merger.", None, widths);
    tower.connector =
        Some(Connector { merged, averages: false, stages, taps, is_bidirectional: false });
    spec.tower = Some(tower);
    reader(files, vision.patch_size * merged)
}

fn read(sight: &JsonFile) -> Result<Vision> {
    let side = sight.size_or("num_position_embeddings", 2304)?.isqrt();
    let vision = Vision::read(&sight.with_defaults(json!({
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": sight.size_or("depth", 27)?,
        "num_attention_heads": sight.size_or("num_heads", 16)?,
        "num_channels": sight.size_or("in_channels", 3)?,
        "image_size": side * sight.size_or("patch_size", 16)?,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    })))?;
    if !vision.model.sizes.head_size.is_multiple_of(4) {
        return Err(sight.refuse("the size of its tower's heads must divide by 4"));
    }
    Ok(vision)
}

fn tower(vision: &Vision, sight: &JsonFile, modules: &mut Modules) -> Result<Tower> {
    let &Vision { ref model, patch_size: size, channels, side } = vision;
    let hidden = model.sizes.hidden;
    let blocks = (0..model.sizes.layers).map(|index| {
        let layer = &mut modules.under(format!("visual.blocks.{index}."));
        let qkv = layer.fused("attn.qkv", &[hidden; 3], hidden, true);
        let output = layer.linear("attn.proj", hidden, hidden, true);
        let attention =
            AttentionSpec { rope: Some(0), ..model.sizes.attention(qkv, output, Window::ALL) };
        let mlp = model.mlp(layer, ["mlp.linear_fc1", "mlp.linear_fc2"]);
        vec![model.branch(layer, "norm1", attention), model.branch(layer, "norm2", mlp)]
    });
    let mut stack = Stack::new(hidden, blocks.collect());
    let base = Rope::parameters(sight)?.positive_or("rope_theta", 1e4)?;
    stack.ropes.push(Rope::axial(base, model.sizes.head_size / 2));
    let frames = sight.size_or("temporal_patch_size", 2)?;
    let mut scope = modules.under("visual.");
    let patches = Patches {
        projection: scope.windowed(
            "patch_embed.proj",
            channels * frames * size * size,
            hidden,
            true,
        ),
        size,
        channels,
        frames,
        class_token: None,
        positions: scope.embedding("pos_embed", side * side, hidden),
        side,
        interpolation: Some(Interpolation::Bilinear),
    };
    Ok(patches::tower(patches, stack))
}

fn merger(
    modules: &mut Modules,
    path: &str,
    norm: Option<ModuleId>,
    [inputs, outputs]: [usize; 2],
) -> Vec<Stage> {
    let mut scope = modules.under(path);
    let mut stages = Vec::from_iter(norm.map(Stage::Norm));
    stages.push(Stage::Linear(scope.linear("linear_fc1", inputs, inputs, true), Activation::Gelu));
    stages.push(Stage::Linear(
        scope.linear("linear_fc2", inputs, outputs, true),
        Activation::Identity,
    ));
    stages
}

/// A token stands for a square with the side `unit`.
fn reader(files: &VisionFiles<'_>, unit: usize) -> Result<ImageReader> {
    let processor = files.processor;
    processor.refuse_other("do_resize", true)?;
    if processor.size_or("patch_size", 14)? * processor.size_or("merge_size", 2)? != unit {
        return Err(processor.refuse("patch_size and merge_size must be the tower's"));
    }
    let size = processor.section(&["size"])?;
    let least = processor.size_or("min_pixels", size.size_or("shortest_edge", 56 * 56)?)?;
    let most = processor.size_or("max_pixels", size.size_or("longest_edge", 28 * 28 * 1280)?)?;
    let defaults = json!({
        "resample": 3,
        "image_mean": CLIP_MEAN,
        "image_std": CLIP_STD,
    });
    let (token, marker) = files.token(&["image_token_id"], 151_655)?;
    let one = marker.clone();
    let plan = move |size| {
        let [rows, columns] = grid(size, unit, [least, most])?;
        let sizes = vec![[rows * unit, columns * unit]];
        Ok(ImagePlan { sizes, tile: None, text: one.repeat(rows * columns) })
    };
    let settings = read_levels(processor, defaults)?;
    Ok(ImageReader { settings, marker, token, wants_parts: false, plan: Box::new(plan) })
}

/// The rows and columns of tokens that best keep its size, within a range of pixels.
fn grid(size @ [height, width]: Size, unit: usize, [least, most]: [usize; 2]) -> Result<Size> {
    if height.max(width) > MAX_ASPECT_RATIO * height.min(width) {
        bail!(
            "the image is {width}×{height}, and no side may be over {MAX_ASPECT_RATIO} times the other"
        );
    }
    let area = (height * width) as f64;
    let sides = size.map(|side| side as f64);
    let unit = unit as f64;
    let nearest = sides.map(|side| (side / unit).round_ties_even());
    let pixels = (nearest[0] * nearest[1] * unit * unit) as usize;
    let fitted = if pixels > most {
        sides.map(|side| (side / (area / most as f64).sqrt() / unit).floor().max(1.0))
    } else if pixels < least {
        sides.map(|side| (side * (least as f64 / area).sqrt() / unit).ceil())
    } else {
        nearest
    };
    Ok(fitted.map(|count| count as usize))
}

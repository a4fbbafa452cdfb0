//! How Idefics3 and SmolVLM see: an image is cut into tiles, each of which goes through SigLIP's tower.

use berth_core::error::Result;
use serde_json::json;

use super::siglip;
use crate::{
    activation::Activation,
    image_reader::{ImagePlan, ImageReader, Size, VisionFiles},
    spec::{Connector, ModelSpec, Stage, Tower},
    vision::read_levels,
};

const AROUND: &str = "<fake_token_around_image>";
/// The processor's own limit.
const LONGEST_SIDE: usize = 4096;

struct Tiling {
    /// What the longer side is first scaled to.
    longest: Option<usize>,
    side: usize,
    splits: bool,
    /// The tokens of one tile.
    tokens: String,
}

pub fn add(files: &VisionFiles<'_>, spec: &mut ModelSpec) -> Result<ImageReader> {
    let VisionFiles { config, processor, .. } = files;
    let defaults = json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32});
    let vision = siglip::read(&config.section(&["vision_config"])?.with_defaults(defaults))?;
    let merged = config.size_or("scale_factor", 2)?;
    if !vision.side.is_multiple_of(merged) {
        return Err(config.refuse(format_args!("scale_factor cannot be {merged}")));
    }
    let count = (vision.side / merged).pow(2);
    let tower = siglip::tower(&vision, &mut spec.modules, "vision_model");
    let inputs = vision.model.sizes.hidden * merged * merged;
    let mut scope = spec.modules.under("connector.");
    let projection = scope.linear("modality_projection.proj", inputs, spec.stack.hidden, false);
    let stages = vec![Stage::Linear(projection, Activation::Identity)];
    let connector =
        Connector { merged, averages: false, stages, taps: Vec::new(), is_bidirectional: false };
    spec.tower = Some(Tower { max_length: count, connector: Some(connector), ..tower });

    let side = processor.section(&["max_image_size"])?.size_or("longest_edge", 364)?;
    if side != vision.model.sizes.positions {
        return Err(processor.lack("a max_image_size that is not the tower's is not implemented"));
    }
    let longest = processor.section(&["size"])?.size_or("longest_edge", 1456)?;
    let (token, marker) = files.token(&["image_token_id"], 128_257)?;
    let tiling = Tiling {
        longest: processor.or("do_resize", true)?.then_some(longest.min(LONGEST_SIDE)),
        side,
        splits: processor.or("do_image_splitting", true)?,
        tokens: marker.repeat(count),
    };
    let half = [0.5; 3];
    let settings =
        read_levels(processor, json!({"resample": 1, "image_mean": half, "image_std": half}))?;
    let plan = Box::new(move |size| Ok(tiling.plan(size)));
    Ok(ImageReader { settings, marker, token, wants_parts: true, plan })
}

/// With this longer side, and with the other as `fit` rounds it.
fn scaled([height, width]: Size, longer: usize, fit: impl Fn(usize) -> usize) -> Size {
    let ratio = width as f64 / height as f64;
    if width >= height {
        [fit((longer as f64 / ratio) as usize).max(1), longer]
    } else {
        [longer, fit((longer as f64 * ratio) as usize).max(1)]
    }
}

impl Tiling {
    fn plan(&self, size: Size) -> ImagePlan {
        let Self { side, tokens, .. } = self;
        let first = self
            .longest
            .map_or(size, |longer| scaled(size, longer, |other| other.next_multiple_of(2)));
        let in_tiles = |length: usize| length.max(1).next_multiple_of(*side);
        let second = match self.splits {
            true => scaled(first, in_tiles(first[0].max(first[1])), in_tiles),
            false => [*side; 2],
        };
        let [rows, columns] = second.map(|length| length / side);
        let tile = (rows * columns > 1).then_some(*side);
        let mut text = String::new();
        if tile.is_some() {
            for row in 1..=rows {
                text.extend(
                    (1..=columns).map(|column| format!("{AROUND}<row_{row}_col_{column}>{tokens}")),
                );
                text += "\n";
            }
            text += "\n";
        }
        text += &format!("{AROUND}<global-img>{tokens}{AROUND}");
        ImagePlan { sizes: vec![first, second], tile, text }
    }
}

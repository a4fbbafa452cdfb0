//! What the towers that see have in common.

use berth_core::error::Result;
use serde_json::json;

use super::{sizes::SizeKeys, transformer::Transformer};
use crate::{
    json_file::JsonFile,
    modules::{ModuleId, Scope},
    spec::{Front, Patches, Stack, Tower},
};

pub struct Vision {
    pub model: Transformer,
    pub patch_size: usize,
    pub channels: usize,
    /// The patches along each side of the images that it was trained on.
    pub side: usize,
}

impl Vision {
    /// The config has its family's defaults, where they are not ViT's.
    pub fn read(config: &JsonFile) -> Result<Self> {
        let config = &config.with_defaults(json!({
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "image_size": 224,
            "patch_size": 16,
            "vocab_size": 1,
        }));
        if let Some(key) =
            ["image_size", "patch_size"].into_iter().find(|key| config.fields[*key].is_array())
        {
            return Err(config.unimplemented(key));
        }
        let model =
            Transformer::read(config, &SizeKeys { positions: "image_size", ..SizeKeys::BERT })?;
        let patch_size = config.size("patch_size")?;
        let side = model.sizes.positions / patch_size;
        if !(1..=1024).contains(&side) || patch_size > 1024 {
            return Err(config
                .refuse(format_args!("patch_size cannot be {patch_size}, with this image_size")));
        }
        let channels = config.size_or("num_channels", 3)?;
        if ![1, 3].contains(&channels) {
            return Err(config.unimplemented("num_channels"));
        }
        Ok(Self { model, patch_size, channels, side })
    }

    /// For single frames of one size, with no class token.
    pub fn patches(
        &self,
        scope: &mut Scope<'_>,
        name: &str,
        has_bias: bool,
        positions: ModuleId,
    ) -> Patches {
        let Self { patch_size: size, channels, side, .. } = *self;
        Patches {
            projection: scope.windowed(
                name,
                channels * size * size,
                self.model.sizes.hidden,
                has_bias,
            ),
            size,
            channels,
            frames: 1,
            class_token: None,
            positions,
            side,
            interpolation: None,
        }
    }
}

pub fn tower(patches: Patches, stack: Stack) -> Tower {
    Tower { front: Front::Patches(patches), stack, max_length: usize::MAX, connector: None }
}

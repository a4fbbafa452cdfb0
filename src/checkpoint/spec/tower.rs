//! A second stack, which reads an image, a recording or a text that is to be rewritten.

use berth_core::media::TowerInput;

use super::{
    head::Stage,
    stack::{Convolution, Stack},
};
use crate::modules::ModuleId;

pub struct Tower {
    pub front: Front,
    pub stack: Stack,
    /// The most rows that it gives for one input, where it has a limit.
    pub max_length: usize,
    /// For one whose rows take the place of tokens in a prompt.
    pub connector: Option<Connector>,
}

/// What makes the rows that go into its first block.
pub enum Front {
    /// The model's one embedding.
    Tokens,
    Patches(Patches),
    /// Over the frames of a spectrum.
    Convolutions(Vec<Convolution>),
}

pub struct Patches {
    /// A linear layer over each square's pixels.
    pub projection: ModuleId,
    /// The side of a square.
    pub size: usize,
    pub channels: usize,
    /// It was trained on video too, and takes an image as this many equal frames.
    pub frames: usize,
    /// A learned row that goes first.
    pub class_token: Option<ModuleId>,
    /// It has a row for that, and then one for each square of a grid of `side` by `side`.
    pub positions: ModuleId,
    pub side: usize,
    /// How they are fitted to another grid, if it takes any.
    pub interpolation: Option<Interpolation>,
}

#[derive(Clone, Copy)]
pub enum Interpolation {
    Bicubic,
    /// With the corners in place.
    Bilinear,
}

pub struct Connector {
    /// Each square of this many patches a side becomes one token.
    pub merged: usize,
    /// They are averaged, and not put side by side.
    pub averages: bool,
    pub stages: Vec<Stage>,
    /// Qwen3-VL's DeepStack: the states after so many blocks go through stages of their own. The
    /// first result joins the image's tokens after the decoder's first block, and so on.
    pub taps: Vec<(usize, Vec<Stage>)>,
    /// In the decoder, an image's tokens all see one another.
    pub is_bidirectional: bool,
}

/// How CLIP and SigLIP score an image's vector against a text's.
#[derive(Clone, Copy)]
pub struct Contrast {
    /// The logarithm of what multiplies their cosine.
    pub scale: ModuleId,
    /// With one, a sigmoid scores each text by itself. Otherwise a softmax scores them together.
    pub bias: Option<ModuleId>,
    /// Every text is padded to the model's length, as it was in training.
    pub pads_texts: bool,
}

impl Tower {
    pub fn patches(&self) -> Option<&Patches> {
        if let Front::Patches(patches) = &self.front { Some(patches) } else { None }
    }

    /// The rows that go through its blocks.
    pub fn length_of(&self, input: &TowerInput) -> usize {
        match (input, &self.front) {
            (TowerInput::Tokens(ids), _) => ids.len(),
            (TowerInput::Values(pixels), Front::Patches(patches)) => {
                let sides = pixels.shape()[2..].iter().map(|side| side / patches.size);
                usize::from(patches.class_token.is_some()) + sides.product::<usize>()
            }
            (TowerInput::Values(_), _) => self.max_length,
        }
    }

    /// The rows and columns of the tokens that an image of this height and width becomes.
    pub fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        let patch = self.patches().map_or(1, |patches| patches.size);
        let merged = self.connector.as_ref().map_or(1, |connector| connector.merged);
        size.map(|side| side / patch / merged)
    }
}

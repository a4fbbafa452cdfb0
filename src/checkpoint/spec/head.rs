//! What follows a model's last block.

use serde::Deserialize;

use crate::{activation::Activation, modules::ModuleId};

/// What is read off an encoder's last layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Head {
    /// Each token's state.
    States,
    /// One vector for the text.
    Pooled,
    /// One vector for an image.
    Image,
    /// Labels for the text, or for the image.
    Sequence,
    /// Labels for each token.
    Token,
    /// Where an answer starts and ends.
    Span,
    /// The vocabulary, at each mask.
    Mask,
}

pub struct HeadSpec {
    pub head: Head,
    /// Each makes one vector of the tokens' states, and these are joined. With none,
    /// [`Head::Sequence`] reads the first token.
    pub pooling: Vec<Pooling>,
    /// A decoder's classifier reads the last token that is not this one.
    pub padding_id: Option<u32>,
    /// CLIP reads up to the first of these.
    pub end_id: Option<u32>,
    pub stages: Vec<Stage>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    RootMean,
    WeightedMean,
    LastToken,
    /// Of all but the first token.
    #[serde(skip)]
    PatchMean,
}

#[derive(Debug, Clone, Copy)]
pub enum Stage {
    Linear(ModuleId, Activation),
    Norm(ModuleId),
    /// A linear layer whose input is added to its output, through another if their widths differ.
    Residual(ModuleId, Activation, Option<ModuleId>),
    /// An MLP after a norm, whose input is added to its output.
    Mlp {
        norm: ModuleId,
        input: ModuleId,
        activation: Activation,
        output: ModuleId,
    },
    /// It makes one row of those of one image.
    AttentionPool(AttentionPool),
    UnitLength,
    /// After the vocabulary's layer.
    LogOdds(Verdict),
    /// After the vocabulary's layer too. It makes one row of those of one text.
    Splade(Splade),
}

/// SigLIP's: one learned query attends to every row.
#[derive(Debug, Clone, Copy)]
pub struct AttentionPool {
    pub probe: ModuleId,
    pub qkv: [ModuleId; 3],
    pub heads: usize,
    pub output: ModuleId,
}

/// Each positive logit `x` counts as `ln(1 + x)`, and each token of the vocabulary gets the largest.
#[derive(Debug, Clone, Copy, Default)]
pub struct Splade {
    /// In place of the largest.
    pub is_sum: bool,
    pub is_damped_twice: bool,
}

/// A generator scores a text by the logit of one token, less that of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Verdict {
    pub yes: usize,
    pub no: Option<usize>,
}

impl HeadSpec {
    pub fn new(head: Head, stages: Vec<Stage>) -> Self {
        Self { head, pooling: Vec::new(), padding_id: None, end_id: None, stages }
    }

    pub fn pooled(head: Head, pooling: &[Pooling], stages: Vec<Stage>) -> Self {
        Self { pooling: pooling.to_vec(), ..Self::new(head, stages) }
    }
}

impl Stage {
    pub fn module(&self) -> Option<ModuleId> {
        match *self {
            Self::Linear(id, _) | Self::Norm(id) | Self::Residual(id, ..) => Some(id),
            Self::Mlp { output, .. } | Self::AttentionPool(AttentionPool { output, .. }) => {
                Some(output)
            }
            Self::UnitLength | Self::LogOdds(_) | Self::Splade(_) => None,
        }
    }
}

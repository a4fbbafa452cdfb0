//! A run of blocks, with what comes before and after them. A model has one, and may have a second in
//! its tower.

use super::{
    attention::AttentionSpec,
    branch::{Body, Branch},
};
use crate::{activation::Activation, modules::ModuleId, rope::Rope};

pub struct Stack {
    pub hidden: usize,
    pub input: InputSpec,
    /// Those of every block, in order.
    pub branches: Vec<Branch>,
    pub block_count: usize,
    pub local_mixing: Option<LocalMixing>,
    pub final_norm: Option<ModuleId>,
    pub ropes: Vec<Rope>,
}

/// What is done to the tokens' embeddings, in this order.
#[derive(Default)]
pub struct InputSpec {
    pub scale: Option<f64>,
    pub token_types: Option<ModuleId>,
    pub positions: Option<ModuleId>,
    /// The row of that table for the first token.
    pub first_position: usize,
    /// RoBERTa counts positions from after its padding token's id.
    pub padding_id: Option<usize>,
    pub norm: Option<ModuleId>,
    pub per_block: Option<PerBlockInput>,
}

/// Gemma 4's small input for each block: a token's row of a second table, added to a projection of
/// its embedding. Both have every block's part, side by side.
#[derive(Clone, Copy)]
pub struct PerBlockInput {
    pub table: ModuleId,
    pub projection: ModuleId,
    /// Of each block's part of the projection.
    pub norm: ModuleId,
}

/// Along a sequence, with zeros beyond its ends. Its module is a linear layer over each window.
#[derive(Clone, Copy)]
pub struct Convolution {
    pub module: ModuleId,
    pub taps: usize,
    pub stride: usize,
    pub activation: Activation,
}

/// DeBERTa-v2's: a convolution of the embeddings is added to the first block's result.
#[derive(Clone, Copy)]
pub struct LocalMixing {
    pub convolution: Convolution,
    /// Of the sum.
    pub norm: ModuleId,
}

impl Stack {
    /// With nothing before its blocks, or after them.
    pub(crate) fn new(hidden: usize, blocks: Vec<Vec<Branch>>) -> Self {
        Self {
            hidden,
            input: InputSpec::default(),
            block_count: blocks.len(),
            branches: blocks.into_iter().flatten().collect(),
            local_mixing: None,
            final_norm: None,
            ropes: Vec::new(),
        }
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.branches.iter().filter_map(|branch| match &branch.body {
            Body::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// How many branches so many blocks have, in a stack whose blocks are alike.
    pub fn branches_in(&self, blocks: usize) -> usize {
        blocks * self.branches.len() / self.block_count
    }

    /// Each with where it keeps the past: an attention's index among the cached layers, or where a
    /// recurrent branch's part of the state starts. Cross-attention has the index of the one before.
    pub fn branches_with_places(&self) -> impl Iterator<Item = (&Branch, usize)> {
        let mut layers = 0;
        let mut state = 0;
        self.branches.iter().map(move |branch| {
            let place = match &branch.body {
                Body::Attention(AttentionSpec { borrows: Some(layer), .. }) => *layer,
                Body::Attention(attention) => {
                    layers += usize::from(attention.cross.is_none());
                    layers - 1
                }
                _ => state,
            };
            state += branch.state_size();
            (branch, place)
        })
    }
}

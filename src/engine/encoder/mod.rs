//! An encoder on one device. A batch is every sequence's tokens in one list, with no padding.

mod attention;
mod heads;

use std::sync::Arc;

use attention::Attention;
use tch::Tensor;

use super::{
    Fault, Weights,
    layer::{Layer, Result, activate},
    segments::Segments,
};
use crate::checkpoint::encoder::{Architecture, Block, Head, Layout, Pooling};

pub struct Sequence {
    /// Never empty, within the model's length, and all in its adapter's vocabulary.
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    pub adapter: u64,
    pub head: Head,
    /// The tokens that its head reads, of which there is at least one.
    pub read: Vec<usize>,
}

/// One sequence's output: a row for each token that was read, or one in all if they were pooled.
pub struct Matrix {
    pub width: usize,
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks_exact(self.width)
    }
}

pub struct Encoder {
    pub weights: Weights,
    pub model: Architecture,
    pub layout: Arc<Layout>,
    pub pooling: Vec<Pooling>,
}

impl Encoder {
    /// Neighbours with the same adapter share its products.
    pub fn run(&self, batch: &[&Sequence]) -> std::result::Result<Vec<Matrix>, Fault> {
        let lengths: Vec<usize> = batch.iter().map(|sequence| sequence.ids.len()).collect();
        self.weights.run(lengths.iter().sum(), || {
            let segments = self
                .weights
                .segments(batch.iter().map(|sequence| (sequence.adapter, sequence.ids.len())))?;
            let attention = Attention::new(&lengths, self.model.heads, self.weights.place)?;
            let mut states = self.embed(batch, &segments)?;
            for block in &self.layout.blocks {
                states = self.block(&states, block, &attention, &segments)?;
            }
            heads::read(self, &states, batch)
        })
    }

    fn embed(&self, batch: &[&Sequence], segments: &Segments<'_>) -> Result<Tensor> {
        let Self { weights: Weights { layers, modules, .. }, model, layout, .. } = self;
        let ids: Vec<usize> =
            batch.iter().flat_map(|sequence| &sequence.ids).map(|&id| id as usize).collect();
        let mut x = layers[modules.embedding].embed(&ids, segments)?;
        if let Some(table) = layout.token_types {
            let types = batch.iter().flat_map(|sequence| &sequence.types);
            let types: Vec<usize> =
                types.map(|&kind| (kind as usize).min(model.token_types - 1)).collect();
            _ = x.f_add_(&layers[table].embed(&types, segments)?)?;
        }
        let positions: Vec<usize> =
            batch.iter().flat_map(|sequence| positions(&sequence.ids, model.padding_id)).collect();
        _ = x.f_add_(&layers[layout.positions].embed(&positions, segments)?)?;
        layers[layout.embedding_norm].norm(&x, model.norm_epsilon, segments)
    }

    fn block(
        &self,
        x: &Tensor,
        block: &Block,
        attention: &Attention,
        segments: &Segments<'_>,
    ) -> Result<Tensor> {
        let layers = &self.weights.layers;
        let linear = |module: usize, x: &Tensor| layers[module].linear(x, segments);
        let add_and_norm = |module: usize, mut y: Tensor, x: &Tensor| {
            layers[module].norm(&y.f_add_(x)?, self.model.norm_epsilon, segments)
        };
        let qkv = Layer::linear_each(&block.qkv.map(|module| &layers[module]), x, segments)?;
        let mixed = attention.apply([&qkv[0], &qkv[1], &qkv[2]])?;
        let x = add_and_norm(block.attention_norm, linear(block.attention_output, &mixed)?, x)?;
        let inner = activate(linear(block.up, &x)?, self.model.activation)?;
        add_and_norm(block.mlp_norm, linear(block.down, &inner)?, &x)
    }
}

/// RoBERTa passes over a padding token, which a text may spell out.
fn positions(ids: &[u32], padding_id: Option<usize>) -> impl Iterator<Item = usize> {
    ids.iter().scan(padding_id.map_or(0, |id| id + 1), move |next, &id| {
        Some(padding_id.filter(|&padding| padding == id as usize).unwrap_or_else(|| {
            *next += 1;
            *next - 1
        }))
    })
}

//! An encoder on one device. A batch is every sequence's tokens in one list, with no padding.

mod attention;
mod heads;
mod sequence;

use std::collections::{HashMap, hash_map::Entry};

use attention::Attention;
pub use sequence::{Matrix, Sequence};

use crate::{
    all_reduce::AllReduce, options::Result, pass::Pass, rotation::Position, weights::Weights,
};

pub struct Encoder {
    pub weights: Weights,
}

impl Encoder {
    /// Neighbours with the same adapter share its products.
    pub fn run(&self, batch: &[&Sequence]) -> Result<Vec<Matrix>> {
        let weights = &self.weights;
        let spec = &weights.spec;
        let lengths = Vec::from_iter(batch.iter().map(|sequence| sequence.ids.len()));
        let mut ids = Vec::with_capacity(lengths.iter().sum());
        let mut types = Vec::with_capacity(ids.capacity());
        let mut positions = Vec::with_capacity(ids.capacity());
        for sequence in batch {
            ids.extend(sequence.ids.iter().map(|&id| id as usize));
            types.extend(sequence.types.iter().map(|&kind| kind as usize));
            positions.extend(positions_of(&sequence.ids, spec.input.padding_id));
        }
        weights.run(ids.len(), || {
            let segments = weights
                .segments(batch.iter().map(|sequence| (sequence.adapter, sequence.ids.len())))?;
            let alone = AllReduce::default();
            let pass = Pass::new(weights, segments, &positions, &alone)?;
            let mut x = pass.embed(&ids, &types, &positions)?;
            let mut attentions = HashMap::new();
            for block in &spec.blocks {
                let window = block.attention.window;
                let attention = match attentions.entry(window) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(Attention::new(&lengths, window, weights.options)?)
                    }
                };
                x = pass.block(x, block, |qkv| attention.apply(qkv, block.attention.scale))?;
            }
            heads::read(weights, &pass.norm(spec.final_norm, x)?, batch)
        })
    }
}

/// RoBERTa passes over a padding token, which a text may spell out.
fn positions_of(ids: &[u32], padding_id: Option<usize>) -> impl Iterator<Item = Position> {
    let mut indices = padding_id.map_or(0, |id| id + 1)..;
    ids.iter().map(move |&id| {
        let index = padding_id.filter(|&padding| padding == id as usize).or_else(|| indices.next());
        Position { index: index.unwrap_or_default(), length: ids.len() }
    })
}

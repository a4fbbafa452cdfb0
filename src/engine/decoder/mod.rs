//! A decoder on one device: its weights and its KV cache.

mod attention;
mod pass;

use attention::KvCache;

use super::{Fault, Weights, shim, transfer};
use crate::{
    checkpoint::decoder::{Architecture, Layout},
    schedule::Chunk,
};

/// A row for each position that a plan wanted, in the plan's order.
pub struct Logits<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

pub struct Decoder {
    pub weights: Weights,
    model: Architecture,
    layout: Layout,
    cache: KvCache,
    /// Kept between steps, since fresh memory of this size costs more than the copy into it.
    logits: Vec<f32>,
}

impl Decoder {
    pub fn new(
        weights: Weights,
        model: Architecture,
        layout: Layout,
        cache_blocks: usize,
    ) -> Result<Self, Fault> {
        let _mode = shim::InferenceMode::enter();
        let cache = KvCache::new(&model, cache_blocks, weights.place)?;
        Ok(Self { weights, model, layout, cache, logits: Vec::new() })
    }

    /// Every token must be in its adapter's vocabulary, and every position in the model's range.
    pub fn step(&mut self, plan: &[Chunk]) -> Result<Logits<'_>, Fault> {
        let Self { weights, model, layout, cache, logits } = self;
        weights.run(plan.iter().map(|chunk| chunk.tokens.len()).sum(), || {
            match pass::run(weights, model, layout, cache, plan)? {
                Some(all) => Ok(Logits {
                    values: transfer::to_floats(&all, logits)?,
                    width: all.size2()?.1 as usize,
                }),
                None => Ok(Logits { values: &[], width: 1 }),
            }
        })
    }
}

//! The blocks of a step of generation, by the CPU's kernels or by libtorch.

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
};

use berth_checkpoint::spec::{AttentionSpec, ModelSpec};
use berth_core::plan::Chunk;
use tch::Tensor;

use super::attention::{Access, Reach};
use crate::{
    all_reduce::AllReduce,
    attend::Scoring,
    cpu, delta_net,
    kv_cache::KvCache,
    options::Result,
    pass::{Embedded, Pass, Past},
    rotation::Position,
    segments::Segments,
    weights::Weights,
};

pub struct Cached<'a> {
    pub weights: &'a Weights,
    pub cache: &'a KvCache,
    pub chunks: &'a [Chunk],
    pub segments: &'a Segments<'a>,
    pub positions: &'a [Position],
    pub all_reduce: &'a AllReduce,
}

impl Cached<'_> {
    pub fn run(&self, embedded: Embedded, branches: Range<usize>) -> Result<Tensor> {
        let Self { weights, cache, chunks, segments, positions, all_reduce } = *self;
        let stack = &weights.spec.stack;
        if let Some(model) = &weights.cpu {
            let part = cpu::Part { stack, branches, all_reduce };
            return cpu::step(model, part, chunks, positions, cache, embedded);
        }
        let mut accesses = HashMap::new();
        let attend = &mut |layer, attention: &AttentionSpec, qkv: &[Tensor]| {
            let (group, cache) = cache.of_layer(layer);
            let group = attention.cross.is_none().then_some(group);
            let sharing = attention.heads / attention.kv_heads;
            let access = match accesses.entry((group, attention.window, sharing)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Access::new(
                    chunks,
                    &Reach::new(weights, attention, group)?,
                    weights.options,
                )?),
            };
            access.attend(cache, qkv, &Scoring::new(weights, attention)?)
        };
        let recurrences = &delta_net::of_chunks(chunks);
        let past = Past { attend, recurrences, states: Some(&cache.states) };
        Pass::new(weights, stack, segments, positions, all_reduce)?.run(embedded, past, branches)
    }
}

/// As if each prompt had run whole, and each later token by itself.
pub fn positions(spec: &ModelSpec, chunks: &[Chunk]) -> Vec<Position> {
    let has_axes = spec.stack.ropes.iter().any(|rope| !rope.axes.is_empty());
    let mut positions = Vec::new();
    for chunk in chunks {
        let images = if has_axes { &chunk.images[..] } else { &[] };
        for token in chunk.start..chunk.end() {
            let mut position = Position::new(token, chunk.prefill_length.max(token + 1));
            // An image takes as many positions as its longer side has tokens.
            for image in images.iter().take_while(|image| image.tokens.start <= token) {
                let within = token - image.tokens.start;
                if within < image.tokens.len() {
                    position.index -= within;
                    position.place = [within / image.columns, within % image.columns];
                } else {
                    position.index -=
                        image.tokens.len() - image.columns.max(image.tokens.len() / image.columns);
                }
            }
            positions.push(position);
        }
    }
    positions
}

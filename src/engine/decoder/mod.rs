//! A decoder on one device, or split among several: its weights and its KV cache.

mod attention;
mod pass;
mod team;

use std::sync::Arc;

use attention::KvCache;
use team::Team;

use super::{Adaptable, Changes, Fault, Precision, Seat, Weights, shim, transfer};
use crate::{
    checkpoint::{
        Slice, Stored,
        decoder::{Architecture, Layout},
    },
    schedule::Chunk,
};

/// A row for each position that a plan wanted, in the plan's order.
pub struct Logits<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

/// One device's part. The first also has the embedding and the head.
struct Shard {
    weights: Weights,
    /// With its own share of the heads.
    model: Architecture,
    layout: Arc<Layout>,
    cache: KvCache,
    is_first: bool,
}

pub struct Decoder {
    shards: Team<Shard>,
    /// Kept between steps, since fresh memory of this size costs more than the copy into it.
    logits: Vec<f32>,
}

impl Decoder {
    /// It has a shard on each seat. The first runs on the thread that steps it.
    pub fn load(
        stored: Arc<Stored>,
        whole: &Architecture,
        layout: Arc<Layout>,
        precision: Precision,
        cache_blocks: usize,
        seats: &[Seat],
    ) -> Result<Self, Fault> {
        let (count, whole) = (seats.len(), whole.clone());
        let load = move |index: usize, seat: &Seat| {
            let (_mode, slice) = (
                shim::InferenceMode::enter(),
                Slice::of_decoder(&stored.modules, &layout, index, count),
            );
            let weights = Weights::load(&stored, slice, precision, seat)?;
            let model = Architecture {
                heads: whole.heads / count,
                kv_heads: whole.kv_heads / count,
                ..whole.clone()
            };
            let cache = KvCache::new(&model, cache_blocks, weights.place)?;
            Ok(Shard { weights, model, layout: layout.clone(), cache, is_first: index == 0 })
        };
        Ok(Self { shards: Team::start(seats, load)?, logits: Vec::new() })
    }

    /// Every token must be in its adapter's vocabulary, and every position in the model's range.
    pub fn step(&mut self, plan: &Arc<[Chunk]>) -> Result<Logits<'_>, Fault> {
        let (plan, Self { shards, logits }) = (plan.clone(), self);
        let all = shards.run(move |shard, peers| pass::run(shard, &plan, peers))?;
        shards.first.weights.run(all.as_ref().map_or(0, |all| all.size()[0] as usize), || match all
        {
            Some(all) => Ok(Logits {
                values: transfer::to_floats(&all, logits)?,
                width: all.size2()?.1 as usize,
            }),
            None => Ok(Logits { values: &[], width: 1 }),
        })
    }
}

impl Adaptable for Decoder {
    fn install(&mut self, id: u64, changes: &Changes) -> Result<(), Fault> {
        let changes = changes.clone();
        self.shards.run(move |shard, peers| shard.weights.install_with(id, &changes, peers))
    }

    fn uninstall(&mut self, id: u64) {
        _ = self.shards.run(move |shard, _| {
            shard.weights.uninstall(id);
            Ok(())
        });
    }
}

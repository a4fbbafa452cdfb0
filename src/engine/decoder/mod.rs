//! A decoder on one device, or split among several: its weights and its KV cache.

mod attention;
mod pass;
mod tensor_parallel;

use std::sync::Arc;

use attention::KvCache;
use berth_checkpoint::{Shard, Stored};
use berth_core::plan::Chunk;
use pass::DecoderShard;
use tensor_parallel::TensorParallelGroup;

use crate::{
    cores::DeviceSlot,
    fault::Fault,
    precision::Precision,
    shim, transfer,
    weights::{Adaptable, Changes, Weights},
};

/// A row for each position that a plan wanted, in the plan's order.
pub struct Logits<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

pub struct Decoder {
    shards: TensorParallelGroup<DecoderShard>,
    /// Kept between steps, since fresh memory of this size costs more than the copy into it.
    logits: Vec<f32>,
}

impl Decoder {
    /// It has a shard on each slot. The first runs on the thread that steps it.
    pub fn load(
        stored: Arc<Stored>,
        precision: Precision,
        cache_blocks: usize,
        slots: &[DeviceSlot],
    ) -> Result<Self, Fault> {
        let count = slots.len();
        let load = move |index: usize, slot: &DeviceSlot| {
            let _mode = shim::InferenceMode::enter();
            let shard = Shard::new(&stored.spec, index, count);
            let weights = Weights::load(&stored, shard, precision, slot)?;
            let cache = KvCache::new(&stored.spec, count, cache_blocks, weights.options)?;
            Ok(DecoderShard { weights, cache })
        };
        Ok(Self { shards: TensorParallelGroup::start(slots, load)?, logits: Vec::new() })
    }

    /// Every token must be in its adapter's vocabulary, and every position in the model's range.
    pub fn step(&mut self, plan: &Arc<[Chunk]>) -> Result<Logits<'_>, Fault> {
        let plan = plan.clone();
        let logits = self.shards.run(move |shard, all_reduce| shard.step(&plan, all_reduce))?;
        let Some(logits) = logits else { return Ok(Logits { values: &[], width: 1 }) };
        let (rows, width) = logits.size2()?;
        let weights = &self.shards.first.weights;
        let values =
            weights.run(rows as usize, || transfer::to_floats(&logits, &mut self.logits))?;
        Ok(Logits { values, width: width as usize })
    }
}

impl Adaptable for Decoder {
    fn install(&mut self, id: u64, changes: &Changes) -> Result<(), Fault> {
        let changes = changes.clone();
        self.shards
            .run(move |shard, all_reduce| shard.weights.install_with(id, &changes, all_reduce))
    }

    fn uninstall(&mut self, id: u64) {
        _ = self.shards.run(move |shard, _| {
            shard.weights.uninstall(id);
            Ok(())
        });
    }
}

//! A decoder on one device, or split among several: its weights and its KV cache.

mod attention;
mod fused;
mod graph_check;
mod graphs;
mod images;
mod pass;
mod prompts;
mod rereading;
mod sampler;
mod shard;
mod sources;
mod tensor_parallel;

use std::sync::Arc;

use berth_checkpoint::{Shard, Stored};
use berth_core::{
    plan::{Capacity, Plan},
    sampling::Picked,
};
pub use rereading::reread;
use sampler::{Picking, Sampler, pick_rows};
use shard::DecoderShard;
use tensor_parallel::TensorParallelGroup;

use crate::{
    cores::DeviceSlot,
    fault::Fault,
    precision::Precision,
    weights::{Adaptable, Changes},
};

pub struct Decoder {
    shards: TensorParallelGroup<DecoderShard>,
}

/// A step that the device may still be running.
pub struct Pending {
    plan: Arc<Plan>,
    picking: Picking,
}

impl Pending {
    /// From logits that were computed elsewhere: a row for each of the plan's picks.
    pub fn of_logits(plan: &Arc<Plan>, logits: &[f32]) -> Result<Self, Fault> {
        let picks = &plan.picks;
        if !logits.len().is_multiple_of(picks.len()) || logits.len() < picks.len() {
            return Err(Fault::Rejected("it gave logits of another shape".into()));
        }
        Ok(Self { plan: plan.clone(), picking: Picking::Done(pick_rows(logits, picks)) })
    }

    pub fn finish(self) -> Result<Vec<Picked>, Fault> {
        self.picking.finish(&self.plan.picks)
    }
}

impl Decoder {
    /// It has a shard on each slot. The first runs on the thread that steps it.
    pub fn load(
        stored: Arc<Stored>,
        precision: Precision,
        capacity: Capacity,
        slots: &[DeviceSlot],
    ) -> Result<Self, Fault> {
        let count = slots.len();
        let load = move |index: usize, slot: &DeviceSlot| {
            DecoderShard::load(
                &stored,
                Shard::new(&stored.spec, index, count),
                precision,
                &capacity,
                slot,
            )
        };
        Ok(Self { shards: TensorParallelGroup::start(slots, load)? })
    }

    /// What is in use on a GPU.
    pub fn kernels(&self) -> Option<String> {
        let DecoderShard { graphs, fused, sampler, .. } = &self.shards.first;
        let sampling = match sampler {
            Sampler::Host => return None,
            Sampler::Libtorch => "libtorch's",
            Sampler::Kernel(_) => "berth's",
        };
        let blocks =
            fused.as_ref().map_or("libtorch's for the blocks", |fused| fused.blocks.describe());
        let graphs = graphs.as_ref().map_or(0, |graphs| graphs.all.len());
        Some(format!("{blocks}, {sampling} for sampling, {graphs} CUDA graphs"))
    }

    /// Whether a step may start before the one whose tokens it awaits has finished.
    pub fn runs_ahead(&self) -> bool {
        matches!(self.shards.first.sampler, Sampler::Kernel(_))
    }

    /// Whether a token has the same bits in any batch, and so as part of a draft.
    pub fn is_batch_invariant(&self) -> bool {
        self.shards.first.weights.cpu.is_some()
    }

    /// Every token must be in its adapter's vocabulary, and every position in the model's range.
    pub fn start(&mut self, plan: &Arc<Plan>, before: Option<&Pending>) -> Result<Pending, Fault> {
        self.shards.first.earlier = before.and_then(|before| before.picking.on_device());
        let shared = plan.clone();
        let logits =
            self.shards.run(move |shard, all_reduce| shard.step(&shared.chunks, all_reduce))?;
        let DecoderShard { weights, sampler, earlier, .. } = &mut self.shards.first;
        let picks = &plan.picks;
        let picking = match logits {
            Some(logits) => weights.run(picks.len(), || {
                sampler.start(&logits, picks, earlier.as_ref(), weights.options)
            })?,
            None => Picking::Done(Vec::new()),
        };
        Ok(Pending { plan: plan.clone(), picking })
    }

    pub fn finish(&self, pending: Pending) -> Result<Vec<Picked>, Fault> {
        self.shards.first.weights.run(0, || pending.finish())
    }
}

impl Adaptable for Decoder {
    fn install(&mut self, id: u64, changes: &Changes) -> Result<(), Fault> {
        let changes = changes.clone();
        self.shards.run(move |shard, all_reduce| shard.weights.install(id, &changes, all_reduce))
    }

    fn uninstall(&mut self, id: u64) {
        _ = self.shards.run(move |shard, _| {
            shard.uninstall(id);
            Ok(())
        });
    }
}

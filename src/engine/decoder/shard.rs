//! One device's part of a decoder, and its part of each step.

use std::ops::Range;

use berth_checkpoint::{Shard, Stored};
use berth_core::plan::{Capacity, Chunk};
use tch::Tensor;

use super::{
    fused::{Fused, Step},
    graph_check,
    graphs::Graphs,
    images::ImageRows,
    pass::{Cached, positions},
    sampler::Sampler,
    sources,
};
use crate::{
    DeviceSlot,
    all_reduce::AllReduce,
    cuda::{
        layout::{Batch, Layout},
        toolkit::{Toolkit, optional},
    },
    kv_cache::KvCache,
    options::{Result, TensorOptions, kind_of},
    packet::{Packet, part},
    pass::{self, Embedded},
    precision::Precision,
    shim,
    weights::Weights,
};

pub struct DecoderShard {
    /// Before all that they point to.
    pub graphs: Option<Graphs>,
    pub fused: Option<Fused>,
    pub weights: Weights,
    cache: KvCache,
    pub sampler: Sampler,
    /// The results of the step before, in the first shard while that step has not finished.
    pub earlier: Option<Tensor>,
}

impl DecoderShard {
    pub fn load(
        stored: &Stored,
        shard: Shard,
        precision: Precision,
        capacity: &Capacity,
        slot: &DeviceSlot,
    ) -> Result<Self> {
        let _mode = shim::InferenceMode::enter();
        let Shard { index, count, .. } = shard;
        let mut weights = Weights::load(stored, shard, precision, slot)?;
        let is_as_on_gpu = precision.gpu_kernels.is_some();
        let cached = TensorOptions { kind: kind_of(precision.cache_type()), ..weights.options };
        let mut cache =
            KvCache::new(capacity, count, stored.spec.state_size(), is_as_on_gpu, cached)?;
        let mut sampler = if is_as_on_gpu { Sampler::Libtorch } else { Sampler::Host };
        let mut fused = None;
        let mut graphs = None;
        if let Some(toolkit) = Toolkit::new(precision.gpu_kernels, weights.options)? {
            fused = optional("the kernels for the blocks", Fused::new(&mut weights, &toolkit))?;
            if index == 0
                && let Some(kernel) =
                    optional("the kernel for sampling", toolkit.get(stored.spec.vocabulary()))?
            {
                sampler = Sampler::Kernel(kernel);
            }
            // Shards meet on the host after each branch.
            if let Some(fused) = fused.as_ref().filter(|_| count == 1) {
                // SAFETY: the shard keeps them together, and its cache is fixed.
                let captured =
                    unsafe { Graphs::capture(fused, &weights, &cache, capacity, &toolkit) };
                graphs = optional("the graphs", captured)?;
            }
            // A graph is made of the same kernels as any other step, so they go with it.
            if let (Some(all), Some(kernels)) = (&graphs, &fused) {
                let outcome = graph_check::check(all, kernels, &mut weights, &mut cache);
                if optional("the kernels for the blocks", outcome)?.is_none() {
                    graphs = None;
                    fused = None;
                }
            }
        }
        Ok(Self { graphs, fused, weights, cache, sampler, earlier: None })
    }

    pub fn uninstall(&mut self, adapter: u64) {
        self.weights.uninstall(adapter);
        self.fused.iter().for_each(|fused| fused.blocks.forget(adapter));
    }

    /// The logits that the plan wants, if it wants any and this is the first shard.
    pub fn step(&mut self, chunks: &[Chunk], all_reduce: &AllReduce) -> Result<Option<Tensor>> {
        let tokens = chunks.iter().map(Chunk::work).sum();
        self.weights.run(0, || crate::meter::unmetered(|| self.cache.make_room(chunks)))?;
        self.weights.run(tokens, || {
            self.cache.copy_blocks(chunks)?;
            sources::store(&self.weights, &self.cache, chunks, all_reduce)?;
            let x = self.states(chunks, all_reduce)?;
            if self.weights.shard.index == 0 { logits(&self.weights, chunks, x) } else { Ok(None) }
        })
    }

    /// What the last block gives.
    fn states(&self, chunks: &[Chunk], all_reduce: &AllReduce) -> Result<Tensor> {
        let Self { weights, cache, .. } = self;
        let options = weights.options;
        let positions = &positions(&weights.spec, chunks);
        let segments =
            weights.segments(chunks.iter().map(|chunk| (chunk.adapter, chunk.tokens.len())))?;
        let embed = |tokens: Tokens, words: &Tensor| {
            if weights.shard.index > 0 {
                return Ok(Embedded {
                    x: all_reduce.sum(None, options.device)?,
                    block_inputs: None,
                });
            }
            let ids = tokens.read(words, self.earlier.as_ref())?;
            let x = pass::embed(weights, &weights.spec.stack, &segments, &ids, &[], positions)?;
            Embedded::new(weights, &segments, &ids, all_reduce.sum(Some(x), options.device)?)
        };

        let images = ImageRows::encode(weights, chunks, all_reduce)?;
        // The kernels know nothing of images, but can read the keys that those leave.
        let adapted = self
            .fused
            .as_ref()
            .filter(|_| images.is_none())
            .map(|fused| fused.blocks.adapted(weights, &segments));
        let (Some(fused), Some(adapted)) = (&self.fused, adapted.transpose()?.flatten()) else {
            let mut packet = Packet::default();
            let x = embed(Tokens::push(chunks, &mut packet), &packet.send(options)?)?;
            let blocks =
                Cached { weights, cache, chunks, segments: &segments, positions, all_reduce };
            return match images {
                Some(images) => images.run(&blocks, x.x),
                None => blocks.run(x, 0..weights.spec.stack.branches.len()),
            };
        };

        let batch = Batch { positions, ropes: &weights.spec.stack.ropes, chunks, adapted };
        let graph =
            self.graphs.as_ref().and_then(|graphs| Some((graphs, graphs.bucket_for(&batch)?)));
        let extent = graph.map_or_else(|| batch.extent(), |(_, bucket)| bucket.extent);
        let mut packet = batch.write(extent);
        let tokens = Tokens::push(chunks, &mut packet);
        if let Some((graphs, bucket)) = graph {
            packet.send_to(&graphs.words)?;
            // SAFETY: the step has just been written, and the cache has made room for it.
            return unsafe { graphs.run(bucket, &embed(tokens, &graphs.words)?.x) };
        }
        let layout = &Layout { extent, words: packet.send(options)? };
        let x = embed(tokens, &layout.words)?.x;
        let step = Step { layout, workspace: &fused.workspace(extent)?, cache, all_reduce };
        // SAFETY: all were made for this layout. What is freed here is reused only by later work.
        unsafe { fused.run(&x, &step, Some(&batch)) }?;
        Ok(x)
    }
}

/// Where a packet has a step's tokens.
struct Tokens {
    ids: Range<usize>,
    /// For each row, an index into the ids, which the picks of the step before then follow.
    sources: Option<Range<usize>>,
}

impl Tokens {
    fn push(chunks: &[Chunk], packet: &mut Packet) -> Self {
        let ids = packet
            .push_indices(chunks.iter().flat_map(|chunk| &chunk.tokens).map(|&id| id as usize));
        let awaited = chunks.iter().flat_map(|chunk| chunk.tokens.iter().map(|_| chunk.awaited));
        let sources =
            awaited.enumerate().map(|(row, pick)| pick.map_or(row, |pick| ids.len() + pick));
        let sources = chunks
            .iter()
            .any(|chunk| chunk.awaited.is_some())
            .then(|| packet.push_indices(sources));
        Self { ids, sources }
    }

    fn read(&self, words: &Tensor, earlier: Option<&Tensor>) -> Result<Tensor> {
        let ids = part(words, &self.ids)?;
        let Some((sources, earlier)) = self.sources.as_ref().zip(earlier) else { return Ok(ids) };
        Ok(Tensor::f_cat(&[ids, earlier.f_select(1, 0)?], 0)?
            .f_index_select(0, &part(words, sources)?)?)
    }
}

fn logits(weights: &Weights, chunks: &[Chunk], mut x: Tensor) -> Result<Option<Tensor>> {
    let Weights { spec, options, .. } = weights;
    let mut rows = Vec::new();
    let mut end = 0;
    for chunk in chunks {
        end += chunk.tokens.len();
        rows.extend(end - chunk.logits..end);
    }
    if rows.is_empty() {
        return Ok(None);
    }
    if rows.len() < end {
        x = x.f_index_select(0, &options.indices(rows)?)?;
    }
    let segments = weights.segments(chunks.iter().map(|chunk| (chunk.adapter, chunk.logits)))?;
    let normed = weights.norm(spec.stack.final_norm, x, &segments)?;
    weights.finish_logits(weights.linear(spec.modules.lm_head, &normed, &segments)?).map(Some)
}

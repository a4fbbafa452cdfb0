//! An encoder on one device. A batch is every sequence's tokens in one list, with no padding.

mod attention;
mod heads;
mod relative;
mod sequence;

use std::collections::{HashMap, hash_map::Entry};

use attention::Attention;
use berth_checkpoint::{Shard, Stored, spec::AttentionSpec};
pub use heads::Outputs;
use relative::RelativeScores;
pub use sequence::{Matrix, Sequence};
use tch::Tensor;

use crate::{
    DeviceSlot,
    all_reduce::AllReduce,
    attend::Scoring,
    cpu,
    cuda::{
        blocks::{Blocks, Walk},
        kernels::flash::ragged,
        layout::Batch,
        toolkit::{Toolkit, optional},
    },
    delta_net,
    options::Result,
    pass::{self, Embedded, Pass, Past},
    precision::Precision,
    rotation::Position,
    shim,
    weights::{Adaptable, Changes, Weights},
};

pub struct Encoder {
    weights: Weights,
    fused: Option<Blocks>,
    is_as_on_gpu: bool,
}

impl Encoder {
    pub fn load(stored: &Stored, precision: Precision, slot: &DeviceSlot) -> Result<Self> {
        let _mode = shim::InferenceMode::enter();
        let mut weights = Weights::load(stored, Shard::whole(&stored.spec), precision, slot)?;
        // The kernels would look for a KV cache in a decoder that embeds.
        let is_causal = stored.spec.attentions().any(|attention| attention.window.after == 0);
        let fused =
            match Toolkit::new(precision.gpu_kernels, weights.options)?.filter(|_| !is_causal) {
                Some(toolkit) => {
                    optional("the kernels for the blocks", Blocks::new(&mut weights, &toolkit))?
                }
                None => None,
            };
        Ok(Self { weights, fused, is_as_on_gpu: precision.gpu_kernels.is_some() })
    }

    /// What is in use on a GPU.
    pub fn kernels(&self) -> Option<String> {
        let blocks = self.fused.as_ref().map_or("libtorch's for the blocks", Blocks::describe);
        self.is_as_on_gpu.then(|| blocks.to_owned())
    }

    /// Whether a pass may still be running when it has been started.
    pub fn runs_ahead(&self) -> bool {
        self.is_as_on_gpu
    }

    /// Neighbours with the same adapter share its products.
    pub fn start(&self, batch: &[&Sequence]) -> Result<Outputs> {
        let weights = &self.weights;
        let spec = &weights.spec;
        let mut ids = Vec::with_capacity(batch.iter().map(|sequence| sequence.ids.len()).sum());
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
            let mut x = pass::embed(
                weights,
                &segments,
                &weights.options.indices(ids)?,
                &types,
                &positions,
            )?;
            let adapted = self.fused.as_ref().map(|fused| fused.adapted(weights, &segments));
            if let Some(model) = &weights.cpu {
                x = cpu::encode(model, &segments.sequences, &positions, x)?;
            } else if let (Some(fused), Some(adapted)) =
                (&self.fused, adapted.transpose()?.flatten())
            {
                let batch =
                    Batch { positions: &positions, ropes: &spec.ropes, chunks: &[], adapted };
                self.run_fused(fused, &x, &batch, &segments.sequences)?;
            } else {
                let alone = AllReduce::default();
                let pass = Pass::new(weights, &segments, &positions, &alone)?;
                let mut attend = self.plain_attention(&segments.sequences);
                let past = Past {
                    attend: &mut |_, spec, qkv| attend(spec, qkv),
                    recurrences: &delta_net::of_texts(&segments.sequences),
                    states: None,
                };
                x = pass.run(Embedded { x, block_inputs: None }, past)?;
            }
            heads::start(weights, &weights.norm(spec.final_norm, x, &segments)?, batch)
        })
    }

    pub fn finish(&self, outputs: Outputs) -> Result<Vec<Matrix>> {
        self.weights.run(0, || outputs.finish())
    }

    /// `texts` has the adapter and the length of each.
    fn plain_attention(
        &self,
        texts: &[(u64, usize)],
    ) -> impl FnMut(&AttentionSpec, [&Tensor; 3]) -> Result<Tensor> {
        let weights = &self.weights;
        let lengths = Vec::from_iter(texts.iter().map(|&(_, length)| length));
        let mut attentions = HashMap::new();
        move |spec, qkv| {
            let attention = match attentions.entry(spec.window) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(Attention::new(&lengths, spec.window, weights.options)?)
                }
            };
            let relative = spec.relative.as_ref();
            let relative = relative.map(|each| RelativeScores::new(weights, spec, each, texts));
            attention.apply(qkv, &Scoring::new(weights, spec)?, relative.transpose()?.as_ref())
        }
    }

    fn run_fused(
        &self,
        blocks: &Blocks,
        x: &Tensor,
        batch: &Batch<'_>,
        texts: &[(u64, usize)],
    ) -> Result<()> {
        let options = self.weights.options;
        let layout = &batch.send(options)?;
        let scratch = &blocks.scratch(layout.extent.rows, layout.extent.tiles > 0)?;
        let sequences =
            ragged(&Vec::from_iter(texts.iter().map(|&(_, length)| [length; 2])), options)?;
        let specs = Vec::from_iter(self.weights.spec.attentions());
        let mut plain = self.plain_attention(texts);
        let mut attend = |index: usize, heads: &Tensor, _| {
            let block = &blocks.all[index];
            let inputs = block.shape.heads.split(heads)?;
            match &block.flash {
                Some(flash) => flash.apply(inputs.each_ref(), &sequences),
                None => plain(specs[index], inputs.each_ref()),
            }
        };
        let walk = Walk { layout, scratch, cache: None, all_reduce: &AllReduce::default() };
        // SAFETY: all were made for this layout. What is freed here is reused only by later work.
        unsafe { blocks.run(x, &walk, &mut attend) }
    }
}

impl Adaptable for Encoder {
    fn install(&mut self, id: u64, changes: &Changes) -> Result<()> {
        self.weights.install(id, changes, &AllReduce::default())
    }

    fn uninstall(&mut self, id: u64) {
        self.weights.uninstall(id);
        self.fused.iter().for_each(|fused| fused.forget(id));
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

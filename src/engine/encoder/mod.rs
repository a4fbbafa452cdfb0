//! An encoder on one device. A batch is every sequence's tokens in one list, with no padding.

mod heads;
mod reading;
mod sequence;

use berth_checkpoint::{Shard, Stored};
pub use heads::Outputs;
use reading::{branches_for_all, read_states};
pub use sequence::{Matrix, Sequence};
use tch::Tensor;

use crate::{
    DeviceSlot,
    all_reduce::AllReduce,
    cuda::{
        blocks::{Blocks, Walk},
        kernels::flash::ragged,
        layout::Batch,
        toolkit::{Toolkit, optional},
    },
    decoder,
    options::Result,
    pass,
    precision::Precision,
    rotation::Position,
    shim, tower,
    uncached::{Uncached, plain_attention},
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
        let fused = match Toolkit::new(precision.gpu_kernels, weights.options)?
            .filter(|_| !is_causal && stored.spec.takes_text())
        {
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
        let (images, texts): (Vec<_>, Vec<_>) =
            (0..batch.len()).partition(|&place| batch[place].image.is_some());
        weights.run(batch.iter().map(|sequence| sequence.length()).sum(), || {
            let mut outputs = Outputs::default();
            let at = |places: &[usize]| Vec::from_iter(places.iter().map(|&place| batch[place]));
            if !texts.is_empty() {
                outputs.add(weights, &self.text_states(&at(&texts))?, batch, &texts)?;
            }
            if let Some(tower) = weights.spec.tower.as_ref().filter(|_| !images.is_empty()) {
                let sequences = at(&images);
                let inputs = sequences
                    .iter()
                    .filter_map(|each| Some((each.adapter, &each.image.as_ref()?.input)));
                let done = branches_for_all(&tower.stack, &sequences);
                let all = tower::encode_up_to(
                    weights,
                    tower,
                    &Vec::from_iter(inputs),
                    done,
                    &AllReduce::default(),
                )?;
                let states = read_states(weights, &tower.stack, &sequences, all.last, done)?;
                outputs.add(weights, &states, batch, &images)?;
            }
            Ok(outputs)
        })
    }

    /// Of the rows that are read.
    fn text_states(&self, texts: &[&Sequence]) -> Result<Tensor> {
        let weights = &self.weights;
        let stack = &weights.spec.stack;
        let mut done = stack.branches.len();
        if weights.spec.source_tower().is_some() {
            let x =
                decoder::reread(weights, texts.iter().map(|text| (text.adapter, &text.ids[..])))?;
            return read_states(weights, stack, texts, x, done);
        }
        let segments =
            &weights.segments(texts.iter().map(|text| (text.adapter, text.ids.len())))?;
        let ids = weights
            .options
            .indices(texts.iter().flat_map(|text| &text.ids).map(|&id| id as usize))?;
        let types =
            Vec::from_iter(texts.iter().flat_map(|text| &text.types).map(|&kind| kind as usize));
        let positions =
            texts.iter().flat_map(|text| positions_of(&text.ids, stack.input.padding_id));
        let positions = &Vec::from_iter(positions);
        let mut x = pass::embed(weights, stack, segments, &ids, &types, positions)?;
        let adapted = self.fused.as_ref().map(|fused| fused.adapted(weights, segments));
        if let (Some(fused), Some(adapted)) = (&self.fused, adapted.transpose()?.flatten()) {
            let batch = Batch { positions, ropes: &stack.ropes, chunks: &[], adapted };
            self.run_fused(fused, &x, &batch, &segments.sequences)?;
        } else {
            let all_reduce = &AllReduce::default();
            done = branches_for_all(stack, texts);
            x = Uncached { weights, stack, segments, positions, all_reduce }.run_up_to(x, done)?;
        }
        read_states(weights, stack, texts, x, done)
    }

    pub fn finish(&self, outputs: Outputs) -> Result<Vec<Matrix>> {
        self.weights.run(0, || outputs.finish())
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
        let mut plain = plain_attention(&self.weights, texts);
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
        Position::new(index.unwrap_or_default(), ids.len())
    })
}

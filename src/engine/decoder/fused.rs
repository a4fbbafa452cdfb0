//! The blocks of a step of generation, by berth's GPU kernels.

use std::collections::{HashMap, hash_map::Entry};

use tch::{Kind, Tensor};

use super::prompts::Prompts;
use crate::{
    all_reduce::AllReduce,
    cuda::{
        blocks::{Blocks, Scratch, Walk},
        kernels::attention::PagedAttention,
        layout::{Batch, Extent, Layout},
        toolkit::Toolkit,
    },
    kv_cache::KvCache,
    options::{Result, TensorOptions},
    weights::Weights,
};

pub struct Fused {
    pub blocks: Blocks,
    /// By block.
    paged: Vec<PagedAttention>,
    options: TensorOptions,
}

/// What a step works in.
pub struct Workspace {
    scratch: Scratch,
    partials: Tensor,
}

pub struct Step<'a> {
    pub layout: &'a Layout,
    pub workspace: &'a Workspace,
    pub cache: &'a KvCache,
    pub all_reduce: &'a AllReduce,
}

impl Fused {
    pub fn new(weights: &mut Weights, toolkit: &Toolkit) -> Result<Self> {
        let blocks = Blocks::new(weights, toolkit)?;
        let paged =
            blocks.all.iter().map(|block| toolkit.get(block.shape)).collect::<Result<_>>()?;
        Ok(Self { blocks, paged, options: weights.options })
    }

    pub fn workspace(&self, extent: Extent) -> Result<Workspace> {
        let floats = self.paged.iter().map(|paged| paged.partials(extent)).max().unwrap_or(0);
        Ok(Workspace {
            scratch: self.blocks.scratch(extent.rows, extent.tiles > 0)?,
            partials: Tensor::f_empty([floats as i64], (Kind::Float, self.options.device))?,
        })
    }

    /// Without a batch, every row is a chunk of one token, and a graph can hold it.
    ///
    /// # Safety
    /// As for [`Blocks::run`], with a workspace that has room for the layout.
    pub unsafe fn run(
        &self,
        stream: &Tensor,
        step: &Step<'_>,
        batch: Option<&Batch<'_>>,
    ) -> Result<()> {
        let Step { layout, workspace, cache, all_reduce } = *step;
        let singles = batch.map_or(0, |batch| batch.single_tokens().len());
        let prompts = batch.map_or(&[][..], |batch| &batch.chunks[singles..]);
        let mut prepared = HashMap::new();
        let mut attend = |index: usize, heads: &Tensor, mixed: Tensor| {
            let (group, cache) = cache.of_layer(index);
            // SAFETY: the caller's promise.
            unsafe {
                self.paged[index].launch(heads, (group, cache), &workspace.partials, &mixed, layout)
            }?;
            if !prompts.is_empty() {
                let block = &self.blocks.all[index];
                let prepared = match prepared.entry((group, block.shape.window, block.shape.heads))
                {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(Prompts::new(prompts, group, block, self.options)?)
                    }
                };
                let of_prompts = |all: &Tensor| all.f_slice(0, singles as i64, None, 1);
                prepared.attend(block, cache, &of_prompts(heads)?, &mut of_prompts(&mixed)?)?;
            }
            Ok(mixed)
        };
        let walk = Walk { layout, scratch: &workspace.scratch, cache: Some(cache), all_reduce };
        // SAFETY: the caller's promise.
        unsafe { self.blocks.run(stream, &walk, &mut attend) }
    }
}

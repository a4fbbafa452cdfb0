//! Attention for chunks of several tokens, once the kernels have put their keys in the cache.

use berth_core::plan::Chunk;
use tch::Tensor;

use super::attention::{Access, MAX_GATHERED, Reach};
use crate::{
    attend::Scoring,
    cuda::{
        blocks::Block,
        kernels::{attention::AttentionShape, flash::ragged},
    },
    options::{Result, TensorOptions},
    shim_gpu::Ragged,
};

/// For the layers of one group and one shape.
pub enum Prompts {
    Flash(Vec<Call>),
    Plain(Access),
}

/// Neighbouring chunks, whose keys are gathered together.
pub struct Call {
    rows: i64,
    slots: Tensor,
    sequences: [Ragged; 2],
}

impl Prompts {
    pub fn new(
        chunks: &[Chunk],
        group: usize,
        block: &Block,
        options: TensorOptions,
    ) -> Result<Self> {
        let AttentionShape { heads, window, .. } = block.shape;
        if block.flash.is_none() {
            let sharing = heads.queries / heads.keys;
            let reach = Reach {
                group: Some(group),
                window,
                sharing,
                sees_images_whole: false,
                relative: None,
            };
            return Access::new(chunks, &reach, options).map(Self::Plain);
        }
        let seen = |chunk: &Chunk| chunk.start.saturating_sub(window.before)..chunk.end();
        let mut calls = Vec::new();
        let mut rest = chunks;
        while !rest.is_empty() {
            let mut keys = 0;
            let fits = |chunk: &&Chunk| {
                keys += seen(chunk).len();
                keys <= MAX_GATHERED
            };
            let (members, others) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            let lengths =
                Vec::from_iter(members.iter().map(|chunk| [chunk.tokens.len(), seen(chunk).len()]));
            calls.push(Call {
                rows: lengths.iter().map(|&[queries, _]| queries as i64).sum(),
                slots: options.indices(
                    members
                        .iter()
                        .flat_map(|chunk| seen(chunk).map(|at| chunk.tables[group].slot(at))),
                )?,
                sequences: ragged(&lengths, options)?,
            });
            rest = others;
        }
        Ok(Self::Flash(calls))
    }

    /// `heads` and `output` have the chunks' rows.
    pub fn attend(
        &self,
        block: &Block,
        cache: &Tensor,
        heads: &Tensor,
        output: &mut Tensor,
    ) -> Result<()> {
        let inputs = block.shape.heads.split(heads)?;
        let calls = match self {
            Self::Flash(calls) => calls,
            Self::Plain(access) => {
                let AttentionShape { scale, soft_cap, .. } = block.shape;
                let scoring = Scoring { scale, soft_cap, ..Scoring::default() };
                return Ok(output.f_copy_(&access.attend(cache, &inputs, &scoring)?)?);
            }
        };
        let mut start = 0;
        for (Call { rows, slots, sequences }, flash) in calls.iter().zip(block.flash.iter().cycle())
        {
            let cached = cache.f_index_select(0, slots)?;
            let inputs = [
                inputs[0].f_narrow(0, start, *rows)?,
                cached.f_select(1, 0)?,
                cached.f_select(1, 1)?,
            ];
            output
                .f_narrow(0, start, *rows)?
                .f_copy_(&flash.apply(inputs.each_ref(), sequences)?)?;
            start += rows;
        }
        Ok(())
    }
}

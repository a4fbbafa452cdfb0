//! A stack's blocks over whole sequences, which need no KV cache. Their rows are in one list, with
//! no padding.

mod attention;
mod relative;

use std::{
    collections::{HashMap, hash_map::Entry},
    ops::Range,
};

use attention::Attention;
use berth_checkpoint::spec::{AttentionSpec, Convolution, Stack};
use relative::RelativeScores;
use tch::Tensor;

use crate::{
    all_reduce::AllReduce,
    attend::Scoring,
    cpu, delta_net,
    options::Result,
    pass::{Embedded, Pass, Past},
    rotation::Position,
    segments::Segments,
    weights::Weights,
};

pub struct Uncached<'a> {
    pub weights: &'a Weights,
    pub stack: &'a Stack,
    pub segments: &'a Segments<'a>,
    pub positions: &'a [Position],
    pub all_reduce: &'a AllReduce,
}

impl Uncached<'_> {
    /// Through so many branches, from the first.
    pub fn run_up_to(&self, x: Tensor, end: usize) -> Result<Tensor> {
        let Self { weights, stack, segments, .. } = *self;
        let Some(mixing) = stack.local_mixing else { return self.run(x, 0..end) };
        let lengths = Vec::from_iter(segments.sequences.iter().map(|&(_, length)| length as i64));
        let each = x.f_split_with_sizes(lengths, 0)?.into_iter().zip(&segments.sequences);
        let mixed =
            each.map(|(rows, &(adapter, _))| convolve(weights, mixing.convolution, &rows, adapter));
        let mixed = Tensor::f_cat(&mixed.collect::<Result<Vec<_>>>()?, 0)?;
        let first = stack.branches_in(1);
        let sum = self.run(x, 0..first)?.f_add(&mixed)?;
        self.run(weights.norm(Some(mixing.norm), sum, segments)?, first..end)
    }

    /// It may write over `x`.
    pub fn run(&self, x: Tensor, branches: Range<usize>) -> Result<Tensor> {
        let Self { weights, stack, segments, positions, all_reduce } = *self;
        let texts = &segments.sequences;
        if let Some(model) = &weights.cpu {
            return cpu::encode(
                model,
                cpu::Part { stack, branches, all_reduce },
                texts,
                positions,
                x,
            );
        }
        let mut attend = plain_attention(weights, texts);
        let past = Past {
            attend: &mut |_, spec, qkv| attend(spec, [&qkv[0], &qkv[1], &qkv[2]]),
            recurrences: &delta_net::of_texts(texts),
            states: None,
        };
        let pass = Pass::new(weights, stack, segments, positions, all_reduce)?;
        pass.run(Embedded { x, block_inputs: None }, past, branches)
    }
}

/// By libtorch. `texts` has the adapter and the length of each.
pub fn plain_attention(
    weights: &Weights,
    texts: &[(u64, usize)],
) -> impl FnMut(&AttentionSpec, [&Tensor; 3]) -> Result<Tensor> {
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

/// Along the rows of one sequence.
pub fn convolve(weights: &Weights, spec: Convolution, x: &Tensor, adapter: u64) -> Result<Tensor> {
    let [taps, stride] = [spec.taps, spec.stride].map(|size| size as i64);
    let padded = x.f_pad([0, 0, taps / 2, taps / 2], "constant", 0.0)?;
    let windows = padded.f_unfold(0, taps, stride)?.f_flatten(1, 2)?;
    let y = weights.linear(spec.module, &windows, &weights.one_segment(adapter, &windows)?)?;
    weights.activate(y, spec.activation)
}

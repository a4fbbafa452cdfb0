//! The end of an encoder's pass, which computes only the rows that its heads read.

use berth_checkpoint::spec::{Body, Stack};
use tch::Tensor;

use super::Sequence;
use crate::{
    all_reduce::AllReduce, options::Result, rotation::Position, uncached::Uncached,
    weights::Weights,
};

/// How many branches every row goes through. A last MLP looks at one row at a time.
pub fn branches_for_all(stack: &Stack, sequences: &[&Sequence]) -> usize {
    let reads_all = sequences.iter().all(|each| each.read.len() == each.length());
    let can_wait = stack.block_count > 1
        && stack
            .branches
            .last()
            .is_some_and(|last| matches!(last.body, Body::Mlp(_)) && !last.is_parallel);
    stack.branches.len() - usize::from(can_wait && !reads_all)
}

/// The last states of the rows that are read. `x` has every row, after `done` branches.
pub fn read_states(
    weights: &Weights,
    stack: &Stack,
    sequences: &[&Sequence],
    x: Tensor,
    done: usize,
) -> Result<Tensor> {
    let mut rows = Vec::new();
    let mut start = 0;
    for sequence in sequences {
        rows.extend(sequence.read.iter().map(|token| start + token));
        start += sequence.length();
    }
    let positions = &vec![Position::new(0, 1); rows.len()];
    let mut x = x.f_index_select(0, &weights.options.indices(rows)?)?;
    let segments =
        &weights.segments(sequences.iter().map(|each| (each.adapter, each.read.len())))?;
    if done < stack.branches.len() {
        let blocks =
            Uncached { weights, stack, segments, positions, all_reduce: &AllReduce::default() };
        x = blocks.run(x, done..stack.branches.len())?;
    }
    weights.norm(stack.final_norm, x, segments)
}

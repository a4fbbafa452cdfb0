//! The blocks of a step of generation, on which all threads work together.

use berth_core::plan::Chunk;
use berth_kernels::Float;
use tch::Tensor;

use super::{
    batch::{Batch, Piece},
    blocks::{Caches, Pass, Reduce, Widths},
    memory::{bytes_of, float_of},
    model::{Model, empty},
};
use crate::{
    all_reduce::AllReduce,
    options::Result,
    rotation::Position,
    transfer::{floats, floats_mut},
};

/// `caches` has each block's keys and values, of which no view may be in use meanwhile.
pub fn step(
    model: &Model,
    chunks: &[Chunk],
    positions: &[Position],
    caches: &[Tensor],
    all_reduce: &AllReduce,
    mut x: Tensor,
) -> Result<Tensor> {
    let pieces = Vec::from_iter(chunks.iter().map(|chunk| Piece {
        adapter: chunk.adapter,
        start: chunk.start,
        count: chunk.tokens.len(),
        blocks: &chunk.blocks,
    }));
    let batch = Batch::new(model, &pieces, positions);
    let mut all = Caches { float: Float::Fp32, layers: Vec::with_capacity(caches.len()) };
    for cache in caches {
        all.float = float_of(cache)?;
        // SAFETY: each is borrowed once, and only this thread has the model's tensors.
        all.layers.push(unsafe { &mut *bytes_of(cache) });
    }
    let reduce: Reduce<'_> = &|part| {
        let sum = all_reduce.sum(Some(Tensor::f_from_slice(part)?), tch::Device::Cpu)?;
        part.copy_from_slice(floats(&sum)?);
        Ok(())
    };
    let widths = Widths::of(model);
    let mut scratch = empty([positions.len() * widths.total()])?;
    let pass = Pass::new(model, &batch, floats_mut(&mut x)?, widths, floats_mut(&mut scratch)?);
    pass.run(&mut all, all_reduce.is_shared().then_some(reduce))?;
    Ok(x)
}

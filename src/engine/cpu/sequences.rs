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
    kv_cache::KvCache,
    options::Result,
    rotation::Position,
    transfer::{floats, floats_mut},
};

/// No view of the cache may be in use meanwhile.
pub fn step(
    model: &Model,
    chunks: &[Chunk],
    positions: &[Position],
    cache: &KvCache,
    all_reduce: &AllReduce,
    mut x: Tensor,
) -> Result<Tensor> {
    let pieces = Vec::from_iter(chunks.iter().map(|chunk| Piece {
        adapter: chunk.adapter,
        start: chunk.start,
        count: chunk.tokens.len(),
        tables: &chunk.tables,
    }));
    let batch = Batch::new(model, &pieces, positions);
    let mut all = Caches { float: Float::Fp32, places: &cache.layout.places, parts: Vec::new() };
    for part in &cache.parts {
        all.float = float_of(part)?;
        // SAFETY: each is borrowed once, and only this thread has the model's tensors.
        all.parts.push(unsafe { &mut *bytes_of(part) });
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

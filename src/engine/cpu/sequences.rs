//! The blocks of a step of generation, on which all threads work together.

use berth_core::plan::Chunk;
use berth_kernels::Float;
use tch::Tensor;

use super::{
    batch::{Batch, Piece},
    memory::{bytes_of, float_of},
    model::{Model, empty},
    pass::{Caches, Pass, Reduce},
};
use crate::{
    all_reduce::AllReduce,
    delta_net,
    kv_cache::KvCache,
    options::Result,
    pass::Embedded,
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
    Embedded { mut x, block_inputs }: Embedded,
) -> Result<Tensor> {
    let pieces = Vec::from_iter(chunks.iter().map(|chunk| Piece {
        adapter: chunk.adapter,
        start: chunk.start,
        count: chunk.tokens.len(),
        tables: &chunk.tables,
    }));
    let batch = Batch::new(model, &pieces, delta_net::of_chunks(chunks), positions);
    let mut states = cache.states.shallow_clone();
    let mut all = Caches {
        float: Float::Fp32,
        places: &cache.layout.places,
        parts: Vec::new(),
        states: floats_mut(&mut states)?,
    };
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
    let mut scratch = empty([positions.len() * model.widths.total()])?;
    let pass = Pass::new(model, &batch, floats_mut(&mut x)?, floats_mut(&mut scratch)?);
    let block_inputs = block_inputs.as_ref().map(floats).transpose()?.unwrap_or_default();
    pass.run(block_inputs, &mut all, all_reduce.is_shared().then_some(reduce))?;
    Ok(x)
}

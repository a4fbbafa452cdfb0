//! The blocks of a step of generation, on which all threads work together.

use berth_core::plan::Chunk;
use berth_kernels::{Cache, Float, spread};
use tch::Tensor;

use super::{
    batch::{Batch, Piece},
    memory::{bytes_of, float_of},
    model::{Model, empty},
    pass::{Caches, Part, Pass},
};
use crate::{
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
    Part { stack, branches, all_reduce }: Part<'_>,
    chunks: &[Chunk],
    positions: &[Position],
    cache: &KvCache,
    Embedded { mut x, block_inputs }: Embedded,
) -> Result<Tensor> {
    let pieces = Vec::from_iter(chunks.iter().map(|chunk| Piece {
        adapter: chunk.adapter,
        start: chunk.start,
        count: chunk.tokens.len(),
        tables: &chunk.tables,
        source: chunk.source.as_ref(),
        images: chunk.own_images().filter(|_| model.spec.sees_images_whole()).collect(),
    }));
    let batch = Batch::new(model, stack, &pieces, delta_net::of_chunks(chunks), positions);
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
    let mut scratch = empty([positions.len() * model.widths.total()])?;
    let pass = Pass::new(model, &batch, floats_mut(&mut x)?, floats_mut(&mut scratch)?);
    let block_inputs = block_inputs.as_ref().map(floats).transpose()?.unwrap_or_default();
    pass.run(branches, block_inputs, &mut all, all_reduce.is_shared().then_some(all_reduce))?;
    Ok(x)
}

/// Puts a row of keys, and one of values, into each of these slots of one part of the cache. No view of
/// that may be in use meanwhile, and no slot may come twice.
pub fn store(part: &Tensor, slots: &[usize], [keys, values]: [&Tensor; 2]) -> Result<()> {
    let (_, _, heads, size) = part.size4()?;
    let width = (heads * size) as usize;
    // SAFETY: it is borrowed once, and only this thread has the model's tensors.
    let cache =
        Cache::new(float_of(part)?, heads as usize, size as usize, unsafe { &mut *bytes_of(part) });
    let keys = floats(keys)?;
    let values = floats(values)?;
    spread(slots.len(), &|rows| {
        let of = |index| [keys, values].map(|all| &all[(rows.start + index) * width..][..width]);
        // SAFETY: each slot is one row's, and nothing reads the cache now.
        unsafe { cache.store(&slots[rows.clone()], of) };
    });
    Ok(())
}

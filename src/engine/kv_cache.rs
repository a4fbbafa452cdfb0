//! The paged KV cache. It takes memory only as its blocks come into use.

use std::sync::Arc;

use berth_core::{
    cache::{BLOCK_TOKENS, CacheLayout},
    device::Device,
    plan::{Capacity, Chunk},
};
use tch::{Kind, Tensor};

use crate::{
    Fault, heap,
    nvidia::{driver::Context, virtual_memory::Reservation},
    options::{Result, TensorOptions},
    shim_gpu,
};

/// Slots. A step that fails part of the way keeps what it took, so the steps are small.
const GROWTH: usize = 1024;

pub struct KvCache {
    pub layout: Arc<CacheLayout>,
    /// One for each part of a block: slots by keys-or-values by heads by head size. The kernels for
    /// CPUs arrange a block's slots in their own way.
    pub parts: Vec<Tensor>,
    /// Slots by this shard's part of a recurrent state. On a CPU, a slot that has never been
    /// written takes no memory.
    pub states: Tensor,
    /// By part. Empty where the tensors have their own memory.
    reservations: Vec<Reservation>,
    /// How many have memory.
    slots: usize,
    max_slots: usize,
}

impl KvCache {
    /// One that `is_fixed` never moves, as the graphs need.
    pub fn new(
        capacity: &Capacity,
        shards: usize,
        state_size: usize,
        is_fixed: bool,
        options: TensorOptions,
    ) -> Result<Self> {
        let layout = capacity.layout.clone();
        let max_slots = capacity.cache_blocks * BLOCK_TOKENS;
        let shape = [capacity.state_slots, state_size / shards].map(|size| size as i64);
        let states = Tensor::f_empty(shape, (Kind::Float, options.device))?;
        if let tch::Device::Cuda(index) = options.device {
            let context = Context::of(index)?;
            let shapes = part_shapes(&capacity.layout, max_slots, shards);
            match shapes.map(|shape| reserve(context, shape, options)).collect() {
                Ok((parts, reservations)) => {
                    return Ok(Self { layout, parts, states, reservations, slots: 0, max_slots });
                }
                // Some virtual GPUs cannot.
                Err(fault) => tracing::warn!("the KV cache takes all of its memory now: {fault}"),
            }
        }
        let slots = if is_fixed { max_slots } else { 0 };
        let parts = empty_parts(&layout, slots, shards, options)?;
        Ok(Self { layout, parts, states, reservations: Vec::new(), slots, max_slots })
    }

    /// For a model with no recurrent state.
    pub fn for_one_pass(
        layout: CacheLayout,
        blocks: usize,
        options: TensorOptions,
    ) -> Result<Self> {
        let slots = blocks * BLOCK_TOKENS;
        Ok(Self {
            parts: empty_parts(&layout, slots, 1, options)?,
            layout: Arc::new(layout),
            states: Tensor::f_empty([0, 0], (Kind::Float, options.device))?,
            reservations: Vec::new(),
            slots,
            max_slots: slots,
        })
    }

    /// Makes the copies that the plan asks for.
    pub fn copy_blocks(&self, plan: &[Chunk]) -> Result<()> {
        for &[from, to] in plan.iter().flat_map(|chunk| &chunk.copies) {
            for part in &self.parts {
                let block = |id| part.f_narrow(0, (id * BLOCK_TOKENS) as i64, BLOCK_TOKENS as i64);
                block(to)?.f_copy_(&block(from)?)?;
            }
        }
        Ok(())
    }

    /// The group whose blocks a layer uses, and its part of them.
    pub fn of_layer(&self, layer: usize) -> (usize, &Tensor) {
        let place = self.layout.places[layer];
        (place.group, &self.parts[place.part])
    }

    /// Grows to hold every block of the plan.
    pub fn make_room(&mut self, plan: &[Chunk]) -> Result<()> {
        let sources = plan.iter().flat_map(|chunk| &chunk.source).map(|cached| &cached.table);
        let tables = plan.iter().flat_map(|chunk| &chunk.tables).chain(sources);
        let last = tables.flat_map(|table| &table.blocks).max();
        let needed = last.map_or(0, |last| (last + 1) * BLOCK_TOKENS);
        if needed <= self.slots {
            return Ok(());
        }
        if self.reservations.is_empty() {
            return self.move_to(needed.max(2 * self.slots).min(self.max_slots));
        }
        match self.commit(needed.max(self.slots + GROWTH).min(self.max_slots)) {
            Err(Fault::OutOfMemory) => {
                shim_gpu::berth_empty_gpu_cache();
                self.commit(needed)
            }
            outcome => outcome,
        }
    }

    fn commit(&mut self, slots: usize) -> Result<()> {
        for (part, reservation) in self.parts.iter().zip(&mut self.reservations) {
            reservation
                .commit(slots * part.stride()[0] as usize * part.kind().elt_size_in_bytes())?;
        }
        self.slots = slots;
        Ok(())
    }

    /// A part at a time, so that little is held twice.
    fn move_to(&mut self, slots: usize) -> Result<()> {
        for part in &mut self.parts {
            let mut shape = part.size();
            shape[0] = slots as i64;
            let larger = Tensor::f_empty(shape, (part.kind(), part.device()))?;
            let kept = |tensor: &Tensor| tensor.f_narrow(0, 0, self.slots as i64);
            kept(&larger)?.f_copy_(&kept(part)?)?;
            *part = larger;
        }
        self.slots = slots;
        // The smaller ones have left holes that nothing will fill.
        heap::return_memory(Device::Cpu);
        Ok(())
    }
}

fn part_shapes(
    layout: &CacheLayout,
    slots: usize,
    shards: usize,
) -> impl Iterator<Item = [i64; 4]> {
    let shape = move |&[heads, size]: &[usize; 2]| [slots, 2, heads / shards, size];
    layout.parts.iter().map(shape).map(|shape| shape.map(|size| size as i64))
}

fn empty_parts(
    layout: &CacheLayout,
    slots: usize,
    shards: usize,
    options: TensorOptions,
) -> Result<Vec<Tensor>> {
    let shapes = part_shapes(layout, slots, shards);
    shapes.map(|shape| Ok(Tensor::f_empty(shape, (options.kind, options.device))?)).collect()
}

fn reserve(
    context: Context,
    shape: [i64; 4],
    options: TensorOptions,
) -> Result<(Tensor, Reservation)> {
    let strides = [1, 2, 3, 4].map(|axis| shape[axis..].iter().product::<i64>());
    let bytes = (shape[0] * strides[0]) as usize * options.kind.elt_size_in_bytes();
    let mut reservation = Reservation::new(context, bytes)?;
    // libtorch asks which device has the first byte.
    reservation.commit(1)?;
    // SAFETY: the cache keeps the reservation, and puts memory behind a slot before it is used.
    let part = unsafe {
        Tensor::f_from_blob(
            reservation.start as *const u8,
            &shape,
            &strides,
            options.kind,
            options.device,
        )
    }?;
    Ok((part, reservation))
}

//! The CPU's own code for what a model spends its time on, over plain slices of FP32. Each kernel
//! is written once for any width of vector, and runs on libtorch's threads.

mod attention;
mod lanes;
mod low_rank;
mod packed;
mod pointwise;
mod product;
#[cfg(test)]
mod tests;
mod tile;

use std::{marker::PhantomData, ops::Range};

pub use attention::{Heads, Memory, Span, attend};
pub use lanes::Isa;
pub use low_rank::{LowRank, add_low_ranks};
pub use packed::{Packed, Storage};
pub use pointwise::{gate_with_silu, rms_norm, rotate};
pub use product::{Product, multiply};

use super::shim::spread;

/// A matrix that several threads write, each its own part.
struct Shared<'a, T> {
    start: *mut T,
    length: usize,
    width: usize,
    _borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out parts, under the promise that they do not overlap.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    fn new(all: &'a mut [T], width: usize) -> Self {
        Self { start: all.as_mut_ptr(), length: all.len(), width, _borrowed: PhantomData }
    }

    /// # Safety
    /// Nothing else may be using these columns of this row.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        let first = row * self.width;
        assert!(first + columns.end <= self.length);
        // SAFETY: it is within the slice, as just checked, and the caller has it alone.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(first + columns.start), columns.len())
        }
    }
}

/// Gives `work` runs of `piece` items, with the index of each run, on as many threads as pay.
fn spread_over<T: Send>(all: &mut [T], piece: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let (length, shared) = (all.len(), Shared::new(all, piece));
    spread(length.div_ceil(piece), &|index| {
        // SAFETY: each index is given out once.
        work(index, unsafe { shared.part(index, 0..piece.min(length - index * piece)) });
    });
}

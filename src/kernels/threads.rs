//! How a kernel divides its work among threads.

use std::{
    marker::PhantomData,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// Runs a function on each of a pool's threads at once, and returns when all have finished.
pub type ThreadPool = fn(&(dyn Fn() + Sync));

static POOL: OnceLock<ThreadPool> = OnceLock::new();

/// Until this is called, kernels run on their caller's thread alone.
pub fn use_thread_pool(pool: ThreadPool) {
    POOL.get_or_init(|| pool);
}

/// Calls `work` with each number below `count`. A thread takes the next when it is free, so one
/// that the system has put aside holds up little.
pub fn spread(count: usize, work: &(dyn Fn(usize) + Sync)) {
    let Some(pool) = POOL.get().filter(|_| count > 1) else { return (0..count).for_each(work) };
    let next = AtomicUsize::new(0);
    pool(&|| {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        indices.take_while(|&index| index < count).for_each(work);
    });
}

/// A matrix that several threads write, each its own part.
pub struct Shared<'a, T> {
    start: *mut T,
    length: usize,
    width: usize,
    _borrowed: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out parts, under the promise that they do not overlap.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(all: &'a mut [T], width: usize) -> Self {
        Self { start: all.as_mut_ptr(), length: all.len(), width, _borrowed: PhantomData }
    }

    /// # Safety
    /// Nothing else may be using these columns of this row.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        let first = row * self.width;
        assert!(first + columns.end <= self.length);
        // SAFETY: it is within the slice, as just checked, and the caller has it alone.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(first + columns.start), columns.len())
        }
    }
}

/// Gives `work` runs of `piece` items, with the index of each run, on as many threads as pay.
pub fn spread_over<T: Send>(all: &mut [T], piece: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let length = all.len();
    let shared = Shared::new(all, piece);
    spread(length.div_ceil(piece), &|index| {
        // SAFETY: each index is given out once.
        work(index, unsafe { shared.part(index, 0..piece.min(length - index * piece)) });
    });
}

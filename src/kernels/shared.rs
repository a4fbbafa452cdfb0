//! Memory that several threads write, each its own part.

use std::{marker::PhantomData, ops::Range};

use crate::team::spread;

/// A matrix with rows of `width`.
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

    /// The start of a row that is known to be whole.
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> *mut T {
        assert!((row + 1) * self.width <= self.length);
        self.start.wrapping_add(row * self.width)
    }

    /// # Safety
    /// Nothing may be writing these columns of this row.
    pub(crate) unsafe fn read(&self, row: usize, columns: Range<usize>) -> &[T] {
        assert!(columns.end <= self.width);
        // SAFETY: it is within the row, and the caller's promise.
        unsafe { std::slice::from_raw_parts(self.row(row).add(columns.start), columns.len()) }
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

/// Gives `work` each run's index, and its rows of every matrix. A matrix comes with its width, and
/// run `n` has the rows from `bounds[n]` to `bounds[n + 1]`.
pub fn spread_rows<const COUNT: usize>(
    bounds: &[usize],
    matrices: [(&mut [f32], usize); COUNT],
    work: &(dyn Fn(usize, [&mut [f32]; COUNT]) + Sync),
) {
    assert!(bounds.is_sorted());
    let shared = matrices.map(|(all, width)| Shared::new(all, width));
    spread(bounds.len().saturating_sub(1), &|runs| {
        for run in runs {
            let count = bounds[run + 1] - bounds[run];
            // SAFETY: each run is given out once, and the runs do not overlap.
            let parts =
                shared.each_ref().map(|all| unsafe { all.part(bounds[run], 0..count * all.width) });
            work(run, parts);
        }
    });
}

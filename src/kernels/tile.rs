//! The innermost loops: a few rows against two or four vectors of outputs, with every sum in a register.
//! Each output is summed in the order of its inputs, so a row has the same bits in any tile.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::isa::{Floats, Lanes, common_length};

pub type Sums<S, const ROWS: usize> = [[Floats<S>; 2]; ROWS];
/// Those of two panels.
pub type DoubleSums<S, const ROWS: usize> = [[Floats<S>; 4]; ROWS];

/// Work that is compiled for each height of tile. `run` must be inlined.
pub trait Tiled {
    /// Eight at the most.
    const MOST_ROWS: usize;

    fn run<const ROWS: usize>(&mut self, first_row: usize);
}

/// The tiles are of about equal height: two of four keep more sums busy than six and two.
#[inline(always)]
pub fn in_tiles<T: Tiled>(rows: Range<usize>, mut work: T) {
    let mut first = rows.start;
    for tiles_left in (1..=rows.len().div_ceil(T::MOST_ROWS)).rev() {
        let left = rows.end - first;
        let count = if tiles_left > 3 { T::MOST_ROWS } else { left.div_ceil(tiles_left) };
        match count {
            1 => work.run::<1>(first),
            2 => work.run::<2>(first),
            3 => work.run::<3>(first),
            4 if const { T::MOST_ROWS >= 4 } => work.run::<4>(first),
            5 if const { T::MOST_ROWS >= 5 } => work.run::<5>(first),
            6 if const { T::MOST_ROWS >= 6 } => work.run::<6>(first),
            7 if const { T::MOST_ROWS >= 7 } => work.run::<7>(first),
            8 if const { T::MOST_ROWS >= 8 } => work.run::<8>(first),
            _ => unreachable!(),
        }
        first += count;
    }
}

/// `length` values of each row.
#[inline(always)]
pub fn rows_at<T, const ROWS: usize>(
    all: &[T],
    length: usize,
    start_of: impl Fn(usize) -> usize,
) -> [&[T]; ROWS] {
    let mut rows = [&[][..]; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        // Otherwise the compiler finds each row from the one before, at every step of a loop.
        let start = std::hint::black_box(all[start_of(index)..][..length].as_ptr());
        // SAFETY: it is the slice that has just been checked.
        *row = unsafe { std::slice::from_raw_parts(start, length) };
    }
    rows
}

/// The same `length` values of each row.
#[inline(always)]
pub fn parts_of<T, const ROWS: usize>(
    mut rows: [&[T]; ROWS],
    start: usize,
    length: usize,
) -> [&[T]; ROWS] {
    for row in &mut rows {
        *row = &row[start..][..length];
    }
    rows
}

/// Adds each of a row's values times the vectors that `weights` gives for its index.
#[inline(always)]
pub fn accumulate<S: Lanes, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[Floats<S>; VECTORS]; ROWS],
    rows: [&[f32]; ROWS],
    mut weights: impl FnMut(usize) -> [Floats<S>; VECTORS],
) {
    for input in 0..common_length(rows) {
        let weights = weights(input);
        for (row, sums) in rows.iter().zip(&mut *sums) {
            // SAFETY: the rows have this length.
            let value = simd.splat_f32s(unsafe { *row.get_unchecked(input) });
            for (sum, weights) in sums.iter_mut().zip(&weights) {
                *sum = simd.mul_add_e_f32s(value, *weights, *sum);
            }
        }
    }
}

#[inline(always)]
pub fn load<S: Lanes>(simd: S, values: &[f32]) -> [Floats<S>; 2] {
    let mut sums = [simd.splat_f32s(0.0); 2];
    cast_slice_mut(&mut sums).copy_from_slice(&values[..2 * S::F32_LANES]);
    sums
}

/// What [`store`] has put in `place`.
#[inline(always)]
pub fn load_stored<S: Lanes>(simd: S, place: &[f32]) -> [Floats<S>; 2] {
    if place.len() >= 2 * S::F32_LANES {
        return load(simd, place);
    }
    let mut padded = [simd.splat_f32s(0.0); 2];
    store_part(place, &mut cast_slice_mut(&mut padded)[..place.len()]);
    padded
}

/// As many as `place` has room for.
#[inline(always)]
pub fn store<S: Lanes>(sums: [Floats<S>; 2], place: &mut [f32]) {
    // The usual length is known when this is compiled, which makes its copy two stores.
    if let Some(whole) = place.get_mut(..2 * S::F32_LANES) {
        whole.copy_from_slice(cast_slice(&sums));
    } else {
        store_part(cast_slice(&{ sums }), place);
    }
}

#[cold]
fn store_part(sums: &[f32], place: &mut [f32]) {
    place.copy_from_slice(&sums[..place.len()]);
}

/// Asks the memory for weights before they are needed, a little at each step of a tile.
pub struct Prefetch {
    pub next: *const u8,
    pub step: usize,
}

impl Prefetch {
    #[inline(always)]
    pub fn step(&mut self, simd: impl Lanes) {
        simd.prefetch(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

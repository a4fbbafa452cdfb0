//! Products with matrices as an adapter has them, which are too small or too rare to be packed.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::Simd;

use crate::{
    element::{Element, Float, with_element},
    isa::{Isa, Kernel, Lanes, Units},
    shared::Shared,
    team::spread,
    tile::{self, Tiled, accumulate, in_tiles, rows_at},
};

/// So many of a matrix's rows share each value that is loaded.
const DOTS_AT_ONCE: usize = 4;
const RANKS_AT_ONCE: usize = 32;
const ROWS_AT_ONCE: usize = 6;
const OUTPUTS_OF_A_TASK: usize = 64;

/// A matrix with rows of `width`, one after another.
#[derive(Clone, Copy)]
pub struct Dense<'a> {
    pub float: Float,
    pub bytes: &'a [u8],
    pub width: usize,
}

impl Dense<'_> {
    pub fn row(self, index: usize) -> Self {
        let length = self.bytes.len() / self.rows();
        Self { bytes: &self.bytes[index * length..][..length], ..self }
    }

    fn rows(&self) -> usize {
        with_element!(self.float, T => self.bytes.len() / size_of::<T>() / self.width)
    }
}

/// Writes `x · matrixᵀ` to rows of `stride`.
pub fn multiply_dense(isa: Isa, x: &[f32], matrix: Dense<'_>, y: &mut [f32], stride: usize) {
    let count = matrix.rows();
    let y = Shared::new(y, stride);
    spread(count.div_ceil(OUTPUTS_OF_A_TASK), &|run| {
        let outputs = run.start * OUTPUTS_OF_A_TASK..count.min(run.end * OUTPUTS_OF_A_TASK);
        // SAFETY: no other run has this output.
        let write = |row, output, dot| unsafe { y.part(row, output..output + 1)[0] = dot };
        let width = matrix.width;
        with_element!(matrix.float, T => {
            isa.run(Dots { x, matrix: cast_slice::<_, T>(matrix.bytes), width, outputs, write })
        });
    });
}

/// Adds `x · aᵀ · b` to rows of `stride`. Both matrices have a row for each rank, and one type.
pub fn add_low_rank(isa: Isa, x: &[f32], [a, b]: [Dense<'_>; 2], y: &mut [f32], stride: usize) {
    let rank = a.rows();
    for (x, y) in x.chunks(ROWS_AT_ONCE * a.width).zip(y.chunks_mut(ROWS_AT_ONCE * stride)) {
        for first in (0..rank).step_by(RANKS_AT_ONCE) {
            let ranks = first..rank.min(first + RANKS_AT_ONCE);
            let mut shares = [[0.0; RANKS_AT_ONCE]; ROWS_AT_ONCE];
            with_element!(a.float, T => {
                let write = |row: usize, rank: usize, dot| shares[row][rank - first] = dot;
                let matrix = cast_slice::<_, T>(a.bytes);
                isa.run(Dots { x, matrix, width: a.width, outputs: ranks.clone(), write });
                let matrix = &cast_slice::<_, T>(b.bytes)[first * b.width..ranks.end * b.width];
                let shares = &shares[..x.len() / a.width];
                isa.run(Mix { shares, matrix, width: b.width, y, stride });
            });
        }
    }
}

struct Dots<'a, T, F> {
    x: &'a [f32],
    matrix: &'a [T],
    width: usize,
    outputs: Range<usize>,
    write: F,
}

impl<T: Element, F: FnMut(usize, usize, f32)> Kernel for Dots<'_, T, F> {
    #[inline(always)]
    fn run<U: Units>(mut self, units: U) {
        for first in self.outputs.clone().step_by(DOTS_AT_ONCE) {
            in_tiles(0..self.x.len() / self.width, (units.simd(), &mut self, first));
        }
    }
}

impl<S: Lanes, T: Element, F: FnMut(usize, usize, f32)> Tiled for (S, &mut Dots<'_, T, F>, usize) {
    const MOST_ROWS: usize = 3;

    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first_row: usize) {
        let (simd, ref mut dots, first) = *self;
        let width = dots.width;
        let last = dots.outputs.end - 1;
        let rows = rows_at::<_, ROWS>(dots.x, width, |row| (first_row + row) * width);
        let columns =
            rows_at::<_, DOTS_AT_ONCE>(dots.matrix, width, |at| (first + at).min(last) * width);
        let mut sums = [[simd.splat_f32s(0.0); DOTS_AT_ONCE]; ROWS];
        let whole = width / S::F32_LANES * S::F32_LANES;
        for at in (0..width / S::F32_LANES).map(|vector| vector * S::F32_LANES) {
            for (index, column) in columns.iter().enumerate() {
                simd.prefetch(column.as_ptr().wrapping_add(at + DOTS_AT_ONCE * width));
                // SAFETY: it is below `whole`.
                let weights = unsafe { T::load_at(simd, column.as_ptr().add(at)) };
                for (row, sums) in rows.iter().zip(&mut sums) {
                    // SAFETY: it is below `whole`.
                    let values = unsafe { f32::load_at(simd, row.as_ptr().add(at)) };
                    sums[index] = simd.mul_add_e_f32s(values, weights, sums[index]);
                }
            }
        }
        let mut totals = [[0.0; DOTS_AT_ONCE]; ROWS];
        for (total, sums) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *total = simd.reduce_sum_f32s(*sums);
        }
        for (row, totals) in totals.iter().enumerate() {
            for (output, (column, mut total)) in (first..=last).zip(columns.iter().zip(*totals)) {
                for at in whole..width {
                    total += rows[row][at] * column[at].widen();
                }
                (dots.write)(first_row + row, output, total);
            }
        }
    }
}

/// Adds to each row of `y` its shares of the matrix's rows.
struct Mix<'a, T> {
    shares: &'a [[f32; RANKS_AT_ONCE]],
    matrix: &'a [T],
    width: usize,
    y: &'a mut [f32],
    stride: usize,
}

impl<T: Element> Kernel for Mix<'_, T> {
    #[inline(always)]
    fn run<U: Units>(self, units: U) {
        in_tiles(0..self.shares.len(), (units, self));
    }
}

impl<U: Units, T: Element> Tiled for (U, Mix<'_, T>) {
    const MOST_ROWS: usize = ROWS_AT_ONCE;

    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first_row: usize) {
        let (units, Mix { shares, matrix, width, ref mut y, stride }) = *self;
        let simd = units.simd();
        let ranks = matrix.len() / width;
        let shares = rows_at(shares.as_flattened(), ranks, |row| (first_row + row) * RANKS_AT_ONCE);
        let y = &mut y[first_row * stride..];
        let step = 2 * U::LANES;
        for column in (0..width / step).map(|index| index * step) {
            let mut sums = simd.zeros::<ROWS, <U::Simd as Simd>::f32s>();
            for (row, sums) in sums.iter_mut().enumerate() {
                *sums = tile::load(simd, &y[row * stride + column..]);
            }
            accumulate(
                simd,
                &mut sums,
                shares,
                #[inline(always)]
                |rank| {
                    let start = matrix.as_ptr().wrapping_add(rank * width + column);
                    simd.prefetch(start.wrapping_byte_add(256));
                    // SAFETY: both vectors lie within the rank's row.
                    unsafe { [T::load_at(simd, start), T::load_at(simd, start.add(U::LANES))] }
                },
            );
            for (row, sums) in sums.into_iter().enumerate() {
                tile::store::<U::Simd>(sums, &mut y[row * stride + column..][..step]);
            }
        }
        for column in width / step * step..width {
            for (row, shares) in shares.iter().enumerate() {
                for (rank, share) in shares.iter().enumerate() {
                    y[row * stride + column] += share * matrix[rank * width + column].widen();
                }
            }
        }
    }
}

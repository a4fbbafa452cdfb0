//! Rows times packed weights. Several matrices that take the same rows share one call.

use std::{marker::PhantomData, ops::Range};

use bytemuck::cast_slice;

use crate::{
    isa::{Ints, Kernel, Units},
    layouts::{Layout, with_layout},
    packed::Packed,
    shared::Shared,
    team::spread,
    tile::{self, Prefetch, Tiled, in_tiles, rows_at},
};

/// The rows that meet every panel before the next ones do. They stay in the L2 cache.
const BLOCK_BYTES: usize = 192 << 10;
/// Whole tiles of every height.
const LEAST_BLOCK: usize = 24;
/// How far the memory is kept ahead of a product that waits for it.
const NEAR_BYTES: usize = 2 << 10;

/// Writes `rows · matrixᵀ` for each matrix, side by side, into rows of `stride`. The matrices take
/// rows alike, and `encoded` is what [`Packed::encode`] has made of them.
pub fn multiply(
    matrices: &[&Packed],
    rows: &[f32],
    encoded: &[f32],
    outputs: &mut [f32],
    stride: usize,
) {
    let first = matrices[0];
    let takes = |matrix: &Packed| (matrix.inputs, matrix.encoded_width());
    assert!(matrices.iter().all(|matrix| takes(matrix) == takes(first)));
    assert!(matrices.iter().map(|matrix| matrix.outputs).sum::<usize>() <= stride);
    let count = rows.len() / first.inputs;
    let (rows, row_words) = match first.encoded_width() {
        0 => (cast_slice(rows), first.inputs),
        width => (cast_slice(encoded), width),
    };
    let blocks = count.div_ceil((BLOCK_BYTES / 4 / row_words).max(2 * LEAST_BLOCK));
    let block = count.div_ceil(blocks.max(1)).next_multiple_of(LEAST_BLOCK).max(LEAST_BLOCK);
    let panels: usize = matrices.iter().map(|matrix| matrix.panels).sum();
    let outputs = &Shared::new(outputs, stride);
    spread(count.div_ceil(block) * panels, &|run| {
        for index in run.start / panels..run.end.div_ceil(panels) {
            let mut first_task = index * panels;
            let mut first_column = 0;
            for &matrix in matrices {
                let own = |task: usize| task.saturating_sub(first_task).min(matrix.panels);
                let operands = Operands { matrix, rows, row_words, outputs, first_column };
                let rows = index * block..count.min((index + 1) * block);
                let panels = own(run.start)..own(run.end);
                with_layout!(matrix.storage, L => {
                    matrix.isa.run(Task { operands, rows, panels, layout: PhantomData::<L> })
                });
                first_task += matrix.panels;
                first_column += matrix.outputs;
            }
        }
    });
}

#[derive(Clone, Copy)]
struct Operands<'a> {
    matrix: &'a Packed,
    rows: &'a [i32],
    row_words: usize,
    outputs: &'a Shared<'a, f32>,
    first_column: usize,
}

struct Task<'a, L> {
    operands: Operands<'a>,
    rows: Range<usize>,
    panels: Range<usize>,
    layout: PhantomData<L>,
}

struct Panel<'a, U: Units, L> {
    units: U,
    operands: Operands<'a>,
    weights: &'a [Ints<U::Simd>],
    columns: Range<usize>,
    prefetch: Prefetch,
    layout: PhantomData<L>,
}

impl<L: Layout> Kernel for Task<'_, L> {
    const USES_UNITS: bool = L::USES_UNITS;

    #[inline(always)]
    fn run<U: Units>(self, units: U) {
        let Self { operands, rows, panels, layout } = self;
        let Operands { matrix, first_column, .. } = operands;
        let width = 2 * U::LANES;
        let tiles = rows.len().div_ceil(Panel::<U, L>::MOST_ROWS);
        let step = (L::VECTORS_A_STEP * size_of::<Ints<U::Simd>>()).div_ceil(tiles);
        for index in panels {
            let bytes = matrix.panel(index);
            // Several tiles have the time to bring the next panel, each its share.
            let distance = if tiles > 1 { bytes.len() } else { NEAR_BYTES };
            let prefetch = Prefetch { next: bytes.as_ptr().wrapping_add(distance), step };
            let end = matrix.outputs.min((index + 1) * width);
            let columns = first_column + index * width..first_column + end;
            let weights = cast_slice(bytes);
            in_tiles(rows.clone(), Panel { units, operands, weights, columns, prefetch, layout });
        }
    }
}

impl<U: Units, L: Layout> Tiled for Panel<'_, U, L> {
    const MOST_ROWS: usize = if U::ROWS > 6 { U::ROWS } else { L::NARROW_ROWS };

    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first_row: usize) {
        let Operands { rows, row_words, outputs, .. } = self.operands;
        let rows = rows_at(rows, row_words, |row| (first_row + row) * row_words);
        let sums = L::tile::<U, ROWS>(self.units, self.weights, rows, &mut self.prefetch);
        for (row, sums) in sums.into_iter().enumerate() {
            // SAFETY: no other task has both these rows and this panel.
            let place = unsafe { outputs.part(first_row + row, self.columns.clone()) };
            tile::store::<U::Simd>(sums, place);
        }
    }
}

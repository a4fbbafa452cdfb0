//! Rows times packed weights. Several matrices that take the same rows share one call.

use std::{marker::PhantomData, ops::Range};

use bytemuck::cast_slice;

use crate::{
    isa::{Ints, Kernel, Units},
    layouts::{Layout, Storage, with_layout},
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
                Task {
                    operands: Operands { matrix, rows, row_words, outputs, first_column },
                    rows: index * block..count.min((index + 1) * block),
                    panels: own(run.start)..own(run.end),
                }
                .run();
                first_task += matrix.panels;
                first_column += matrix.outputs;
            }
        }
    });
}

#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub matrix: &'a Packed,
    pub rows: &'a [i32],
    pub row_words: usize,
    pub outputs: &'a Shared<'a, f32>,
    first_column: usize,
}

/// No other task has both these rows and these panels.
pub(crate) struct Task<'a> {
    pub operands: Operands<'a>,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
}

impl Operands<'_> {
    /// Where the outputs have those of a panel of this width.
    #[inline(always)]
    pub fn columns(&self, panel: usize, width: usize) -> Range<usize> {
        let end = self.matrix.outputs.min((panel + 1) * width);
        self.first_column + panel * width..self.first_column + end
    }
}

impl Task<'_> {
    fn run(self) {
        let Packed { isa, storage, .. } = *self.operands.matrix;
        let left =
            if storage == Storage::Bf16Pairs { isa.run_on_matrices(self) } else { Some(self) };
        if let Some(task) = left {
            with_layout!(storage, L => isa.run((task, PhantomData::<L>)));
        }
    }
}

struct Panel<'a, U: Units, L> {
    units: U,
    operands: Operands<'a>,
    weights: &'a [Ints<U::Simd>],
    columns: Range<usize>,
    prefetch: Prefetch,
    layout: PhantomData<L>,
}

impl<L: Layout> Kernel for (Task<'_>, PhantomData<L>) {
    const USES_UNITS: bool = L::USES_UNITS;

    #[inline(always)]
    fn run<U: Units>(self, units: U) {
        let (Task { operands, rows, panels }, layout) = self;
        let tiles = rows.len().div_ceil(Panel::<U, L>::MOST_ROWS);
        let step = (L::VECTORS_A_STEP * size_of::<Ints<U::Simd>>()).div_ceil(tiles);
        for index in panels {
            let bytes = operands.matrix.panel(index);
            // Several tiles have the time to bring the next panel, each its share.
            let distance = if tiles > 1 { bytes.len() } else { NEAR_BYTES };
            let prefetch = Prefetch { next: bytes.as_ptr().wrapping_add(distance), step };
            let columns = operands.columns(index, 2 * U::LANES);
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

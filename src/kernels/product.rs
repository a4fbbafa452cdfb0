//! Rows times packed weights. Several matrices that take the same rows share one call.

use std::{array::from_fn, marker::PhantomData, ops::Range};

use bytemuck::cast_slice;

use crate::{
    coded,
    isa::{Floats, Ints, Kernel, Units},
    layouts::{Layout, Storage, with_layout},
    packed::{Packed, Packing},
    shared::{Shared, spread_rows},
    team::{spread, team_size},
    tile::{self, Prefetch, Tiled, in_tiles, rows_at},
};

/// The rows that meet every panel before the next ones do. They stay in the L2 cache.
const BLOCK_BYTES: usize = 192 << 10;
/// Whole tiles of every height.
const LEAST_BLOCK: usize = 24;
/// How far the memory is kept ahead of a product that waits for it.
const NEAR_BYTES: usize = 2 << 10;
/// With fewer rows a product waits for its weights, and gains nothing by two panels at once.
const ROWS_FOR_PAIRS: usize = 24;

/// Writes `rows · matrixᵀ` for each matrix, side by side, into rows of `stride`. Those matrices that
/// encode rows do it alike, and `encoded` is what [`Packed::encode`] has made of them.
pub fn multiply(
    matrices: &[&Packed],
    rows: &[f32],
    encoded: &[f32],
    outputs: &mut [f32],
    stride: usize,
) {
    assert!(matrices.iter().all(|matrix| matrix.inputs == matrices[0].inputs));
    assert!(matrices.iter().map(|matrix| matrix.outputs).sum::<usize>() <= stride);
    let count = rows.len() / matrices[0].inputs;
    let takes = |matrix: &Packed| matrix.order.is_none().then(|| matrix.row_words());
    let mut column = 0;
    for alike in matrices.chunk_by(|a, b| takes(a).is_some() && takes(a) == takes(b)) {
        let outputs = outputs.get_mut(column..).unwrap_or_default();
        match &alike[0].order {
            None => multiply_alike(alike, count, [rows, encoded], outputs, stride),
            Some(order) => {
                let [rows, encoded] = reorder(alike[0], order, rows);
                multiply_alike(alike, count, [&rows, &encoded], outputs, stride);
            }
        }
        column += alike.iter().map(|matrix| matrix.outputs).sum::<usize>();
    }
}

/// The rows with a value for each of the matrix's columns, and the same encoded.
fn reorder(matrix: &Packed, order: &[u32], rows: &[f32]) -> [Vec<f32>; 2] {
    let count = rows.len() / matrix.inputs;
    let mut reordered = vec![0.0; count * order.len()];
    let mut encoded = vec![0.0; count * matrix.row_words()];
    let buffers = [(&mut reordered[..], order.len()), (&mut encoded[..], matrix.row_words())];
    spread_rows(&Vec::from_iter(0..=count), buffers, &|row, [reordered, encoded]| {
        let row = &rows[row * matrix.inputs..][..matrix.inputs];
        for (value, &input) in reordered.iter_mut().zip(order) {
            *value = row.get(input as usize).copied().unwrap_or(0.0);
        }
        matrix.encode_columns(reordered, encoded);
    });
    [reordered, encoded]
}

fn multiply_alike(
    matrices: &[&Packed],
    count: usize,
    [rows, encoded]: [&[f32]; 2],
    outputs: &mut [f32],
    stride: usize,
) {
    let (rows, row_words) = match matrices[0].row_words() {
        0 => (cast_slice(rows), matrices[0].columns()),
        width => (cast_slice(encoded), width),
    };
    let blocks = count.div_ceil((BLOCK_BYTES / 4 / row_words).max(2 * LEAST_BLOCK));
    let block = count.div_ceil(blocks.max(1)).next_multiple_of(LEAST_BLOCK).max(LEAST_BLOCK);
    let blocks = count.div_ceil(block);
    let tasks_of = |together: usize| -> usize {
        matrices.iter().map(|matrix| matrix.panels.div_ceil(together)).sum()
    };
    // How many panels stay together. Each thread still needs several tasks.
    let together =
        if count >= ROWS_FOR_PAIRS && blocks * tasks_of(2) >= 3 * team_size() { 2 } else { 1 };
    let tasks = tasks_of(together);
    let outputs = &Shared::new(outputs, stride);
    spread(blocks * tasks, &|run| {
        for index in run.start / tasks..run.end.div_ceil(tasks) {
            let mut first_task = index * tasks;
            let mut first_column = 0;
            for &matrix in matrices {
                let own =
                    |task: usize| (task.saturating_sub(first_task) * together).min(matrix.panels);
                Task {
                    operands: Operands { matrix, rows, row_words, outputs, first_column },
                    rows: index * block..count.min((index + 1) * block),
                    panels: own(run.start)..own(run.end),
                }
                .run();
                first_task += matrix.panels.div_ceil(together);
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
        let Packed { isa, packing, .. } = *self.operands.matrix;
        match packing {
            Packing::Plain(Storage::Bf16Pairs) if isa.has_matrix_unit() => {
                isa.run_on_matrices(self)
            }
            Packing::Plain(storage) => {
                with_layout!(storage, L => isa.run((self, PhantomData::<L>)))
            }
            Packing::Coded(coding) => coded::multiply(self, coding),
        }
    }
}

/// One panel, or two that are neighbours.
struct Panels<'a, U: Units, L, const COUNT: usize> {
    units: U,
    operands: Operands<'a>,
    weights: [&'a [Ints<U::Simd>]; COUNT],
    columns: [Range<usize>; COUNT],
    prefetch: Prefetch,
    layout: PhantomData<L>,
}

impl<L: Layout> Kernel for (Task<'_>, PhantomData<L>) {
    const USES_UNITS: bool = L::USES_UNITS;

    #[inline(always)]
    fn run<U: Units>(self, units: U) {
        let (Task { operands, rows, mut panels }, _) = self;
        if const { L::HAS_DOUBLE_TILE && U::ROWS > 6 } {
            while panels.len() > 1 && rows.len() >= ROWS_FOR_PAIRS {
                Panels::<U, L, 2>::multiply(units, operands, rows.clone(), panels.start);
                panels.start += 2;
            }
        }
        for index in panels {
            Panels::<U, L, 1>::multiply(units, operands, rows.clone(), index);
        }
    }
}

impl<'a, U: Units, L: Layout, const COUNT: usize> Panels<'a, U, L, COUNT> {
    #[inline(always)]
    fn multiply(units: U, operands: Operands<'a>, rows: Range<usize>, first: usize) {
        let tiles = rows.len().div_ceil(Self::MOST_ROWS);
        let step = (COUNT * L::VECTORS_A_STEP * size_of::<Ints<U::Simd>>()).div_ceil(tiles);
        let bytes = operands.matrix.panel(first);
        // Several tiles have the time to bring the next panels, each its share.
        let distance = if tiles > 1 { COUNT * bytes.len() } else { NEAR_BYTES };
        let panels = Self {
            units,
            operands,
            weights: from_fn(|index| cast_slice(operands.matrix.panel(first + index))),
            columns: from_fn(|index| operands.columns(first + index, 2 * U::LANES)),
            prefetch: Prefetch { next: bytes.as_ptr().wrapping_add(distance), step },
            layout: PhantomData,
        };
        in_tiles(rows, panels);
    }

    #[inline(always)]
    fn store(&self, row: usize, panel: usize, sums: [Floats<U::Simd>; 2]) {
        // SAFETY: no other task has both these rows and these panels.
        let place = unsafe { self.operands.outputs.part(row, self.columns[panel].clone()) };
        tile::store::<U::Simd>(sums, place);
    }
}

impl<U: Units, L: Layout, const COUNT: usize> Tiled for Panels<'_, U, L, COUNT> {
    const MOST_ROWS: usize = match COUNT {
        1 if U::ROWS <= 6 => L::NARROW_ROWS,
        1 if U::SATURATES => L::SATURATING_ROWS,
        1 => U::ROWS,
        _ => 6,
    };

    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first_row: usize) {
        let Operands { rows, row_words, .. } = self.operands;
        let rows = rows_at(rows, row_words, |row| (first_row + row) * row_words);
        if const { COUNT == 1 } {
            let sums = L::tile::<U, ROWS>(self.units, self.weights[0], rows, &mut self.prefetch);
            for (row, sums) in sums.into_iter().enumerate() {
                self.store(first_row + row, 0, sums);
            }
        } else {
            let both = [self.weights[0], self.weights[COUNT - 1]];
            let sums = L::double_tile::<U, ROWS>(self.units, both, rows, &mut self.prefetch);
            for (row, [a, b, c, d]) in sums.into_iter().enumerate() {
                self.store(first_row + row, 0, [a, b]);
                self.store(first_row + row, 1, [c, d]);
            }
        }
    }
}

//! Rows times packed weights. Several matrices that take the same rows share one call.

use std::{array::from_fn, marker::PhantomData, ops::Range};

use bytemuck::cast_slice;
use pulp::Simd;

use crate::{
    coded,
    isa::{Ints, Kernel, Units},
    layouts::{Layout, Storage, with_layout},
    packed::{Packed, Packing},
    shared::{Shared, spread_rows},
    team::{spread, team_size},
    tile::{self, Prefetch, Tiled, in_tiles, rows_at},
};

/// The rows that meet every panel before the next ones do, for each lane of a vector. They stay in
/// the L2 cache, which is larger where vectors are wider.
const BLOCK_BYTES_A_LANE: usize = 24 << 10;
/// Pairs of panels are taken in parts of so many inputs, which also stay in the L2 cache.
const INPUTS_AT_ONCE: usize = 768;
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

impl Packed {
    /// Whether many rows meet two of its panels at once.
    fn has_pairs(&self) -> bool {
        let Packing::Plain(storage) = self.packing else { return false };
        self.isa.traits().lanes >= 16 && with_layout!(storage, L => L::HAS_DOUBLE_TILE)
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
    let lanes = matrices[0].isa.traits().lanes.max(8);
    let at_once = if matrices[0].has_pairs() { row_words.min(INPUTS_AT_ONCE) } else { row_words };
    let most_rows = lanes * BLOCK_BYTES_A_LANE / 4 / at_once;
    let blocks = count.div_ceil(most_rows.max(2 * LEAST_BLOCK));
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

struct Panel<'a, U: Units, L> {
    units: U,
    operands: Operands<'a>,
    weights: &'a [Ints<U::Simd>],
    columns: Range<usize>,
    prefetch: Prefetch,
    layout: PhantomData<L>,
}

/// Some inputs of two panels that are neighbours. The sums go on from those of the inputs before.
struct Pair<'a, U: Units, L> {
    units: U,
    operands: Operands<'a>,
    inputs: Range<usize>,
    weights: [&'a [Ints<U::Simd>]; 2],
    columns: [Range<usize>; 2],
    /// One for each of the next two panels. The tiles take them in turn.
    prefetches: [Prefetch; 2],
    layout: PhantomData<L>,
}

impl<L: Layout> Kernel for (Task<'_>, PhantomData<L>) {
    const USES_UNITS: bool = L::USES_UNITS;

    #[inline(always)]
    fn run<U: Units>(self, units: U) {
        let (Task { operands, rows, mut panels }, _) = self;
        if const { L::HAS_DOUBLE_TILE && U::ROWS > 6 } && rows.len() >= ROWS_FOR_PAIRS {
            let paired = panels.start..panels.end - panels.len() % 2;
            panels.start = paired.end;
            let count = operands.matrix.columns();
            let size = count.div_ceil(count.div_ceil(INPUTS_AT_ONCE));
            for start in (0..count).step_by(size) {
                let inputs = start..count.min(start + size);
                for first in paired.clone().step_by(2) {
                    let is_last = first + 2 == paired.end && inputs.end < count;
                    let next =
                        if is_last { (paired.start, inputs.end) } else { (first + 2, start) };
                    Pair::<U, L>::multiply(units, operands, rows.clone(), first, &inputs, next);
                }
            }
        }
        for index in panels {
            Panel::<U, L>::multiply(units, operands, rows.clone(), index);
        }
    }
}

impl<'a, U: Units, L: Layout> Panel<'a, U, L> {
    #[inline(always)]
    fn multiply(units: U, operands: Operands<'a>, rows: Range<usize>, index: usize) {
        let tiles = rows.len().div_ceil(Self::MOST_ROWS);
        let step = (L::VECTORS_A_STEP * size_of::<Ints<U::Simd>>()).div_ceil(tiles);
        let bytes = operands.matrix.panel(index);
        // Several tiles have the time to bring the next panel, each its share.
        let distance = if tiles > 1 { bytes.len() } else { NEAR_BYTES };
        let panel = Self {
            units,
            operands,
            weights: cast_slice(bytes),
            columns: operands.columns(index, 2 * U::LANES),
            prefetch: Prefetch { next: bytes.as_ptr().wrapping_add(distance), step },
            layout: PhantomData,
        };
        in_tiles(rows, panel);
    }
}

impl<U: Units, L: Layout> Tiled for Panel<'_, U, L> {
    const MOST_ROWS: usize = match U::ROWS {
        ..=6 => L::NARROW_ROWS,
        _ if U::SATURATES => L::SATURATING_ROWS,
        rows => rows,
    };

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

impl<'a, U: Units, L: Layout> Pair<'a, U, L> {
    /// `next` has the first panel and the first input of the pair that follows.
    #[inline(always)]
    fn multiply(
        units: U,
        operands: Operands<'a>,
        rows: Range<usize>,
        first: usize,
        inputs: &Range<usize>,
        (next_panel, next_input): (usize, usize),
    ) {
        let input_bytes = L::VECTORS_A_STEP * size_of::<Ints<U::Simd>>();
        let step = input_bytes.div_ceil(rows.len().div_ceil(Self::MOST_ROWS) / 2);
        let all = operands.matrix.panel(0);
        let ahead = |index| (next_panel + index) * all.len() + next_input * input_bytes;
        let part = |index| {
            &operands.matrix.panel(first + index)
                [inputs.start * input_bytes..inputs.end * input_bytes]
        };
        let pair = Self {
            units,
            operands,
            inputs: inputs.clone(),
            weights: from_fn(|index| cast_slice(part(index))),
            columns: from_fn(|index| operands.columns(first + index, 2 * U::LANES)),
            prefetches: from_fn(|index| Prefetch {
                next: all.as_ptr().wrapping_add(ahead(index)),
                step,
            }),
            layout: PhantomData,
        };
        in_tiles(rows, pair);
    }
}

impl<U: Units, L: Layout> Tiled for Pair<'_, U, L> {
    const MOST_ROWS: usize = 6;

    #[inline(always)]
    fn run<const ROWS: usize>(&mut self, first_row: usize) {
        let simd = self.units.simd();
        let Operands { rows, row_words, outputs, .. } = self.operands;
        let start_of = |row| (first_row + row) * row_words + self.inputs.start;
        let rows = rows_at(rows, self.inputs.len(), start_of);
        // SAFETY: no other task has both these rows and these panels.
        let place = |row, panel: usize| unsafe {
            outputs.part(first_row + row, self.columns[panel].clone())
        };
        let mut sums = [[simd.splat_f32s(0.0); 4]; ROWS];
        if self.inputs.start > 0 {
            for (row, sums) in sums.iter_mut().enumerate() {
                let [[a, b], [c, d]] = [
                    tile::load_stored(simd, place(row, 0)),
                    tile::load_stored(simd, place(row, 1)),
                ];
                *sums = [a, b, c, d];
            }
        }
        self.prefetches.swap(0, 1);
        let sums = L::double_tile::<U, ROWS>(
            self.units,
            self.weights,
            rows,
            sums,
            &mut self.prefetches[0],
        );
        for (row, [a, b, c, d]) in sums.into_iter().enumerate() {
            tile::store::<U::Simd>([a, b], place(row, 0));
            tile::store::<U::Simd>([c, d], place(row, 1));
        }
    }
}

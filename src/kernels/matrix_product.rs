//! A product in BF16 on a matrix unit: two registers of rows meet the two halves of a panel. It
//! takes products of every size, so that a row has the same bits alone as in a batch.

use bytemuck::cast_slice;

use crate::{
    isa::{MatrixKernel, MatrixUnit, SIDE},
    product::{Operands, Task},
};

// The first four registers have the sums.
const UPPER: usize = 4;
const LOWER: usize = 5;
const LEFT: usize = 6;
const RIGHT: usize = 7;

const PANEL_WIDTH: usize = 2 * SIDE;

/// A register's rows each fill a line of the cache.
#[derive(Default)]
#[repr(align(64))]
struct Sums([[[[f32; SIDE]; SIDE]; 2]; 2]);

impl MatrixKernel for Task<'_> {
    fn run(self, mut unit: impl MatrixUnit) {
        let Self { operands, rows, panels } = self;
        let Operands { matrix, row_words, outputs, .. } = operands;
        if panels.is_empty() {
            return;
        }
        // A change of height is slow, so the last rows overlap those before them.
        let passes = rows.len().div_ceil(2 * SIDE);
        let height = rows.len().div_ceil(2 * passes);
        let mut heights = [height as u8; 8];
        heights[LEFT..].fill(SIDE as u8);
        unit.configure(heights);
        let mut sums = Sums::default();
        for panel in panels {
            let columns = operands.columns(panel, PANEL_WIDTH);
            for pass in 0..passes {
                let first_rows = [2 * pass, 2 * pass + 1]
                    .map(|index| (rows.start + index * height).min(rows.end - height));
                let inputs = first_rows.map(|first| &operands.rows[first * row_words..]);
                multiply(&mut unit, inputs, row_words, cast_slice(matrix.panel(panel)), &mut sums);
                for (first, [left, right]) in first_rows.into_iter().zip(&sums.0) {
                    for row in 0..height {
                        // SAFETY: no other task has both these rows and this panel.
                        let place = unsafe { outputs.part(first + row, columns.clone()) };
                        for (half, sums) in place.chunks_mut(SIDE).zip([left, right]) {
                            half.copy_from_slice(&sums[row][..half.len()]);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn multiply(
    unit: &mut impl MatrixUnit,
    [upper, lower]: [&[i32]; 2],
    row_words: usize,
    panel: &[i32],
    Sums(sums): &mut Sums,
) {
    unit.zero::<0>();
    unit.zero::<1>();
    unit.zero::<2>();
    unit.zero::<3>();
    for (index, weights) in panel.chunks_exact(SIDE * PANEL_WIDTH).enumerate() {
        unit.load::<UPPER>(&upper[index * SIDE..], row_words);
        unit.load::<LEFT>(weights, PANEL_WIDTH);
        unit.multiply::<0, UPPER, LEFT>();
        unit.load::<RIGHT>(&weights[SIDE..], PANEL_WIDTH);
        unit.multiply::<1, UPPER, RIGHT>();
        unit.load::<LOWER>(&lower[index * SIDE..], row_words);
        unit.multiply::<2, LOWER, LEFT>();
        unit.multiply::<3, LOWER, RIGHT>();
    }
    unit.store::<0>(&mut sums[0][0]);
    unit.store::<1>(&mut sums[0][1]);
    unit.store::<2>(&mut sums[1][0]);
    unit.store::<3>(&mut sums[1][1]);
}

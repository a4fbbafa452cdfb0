//! Weights and rows in BF16, two inputs to a lane, with sums in FP32. Both are filled up with zeros
//! to the width of a matrix unit, whose registers take a panel as it lies.

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use pulp::Simd;

use super::layout::{Column, Layout};
use crate::{
    element::Element,
    isa::{Ints, Lanes, SIDE, Traits, Units},
    tile::{Prefetch, Sums, parts_of},
};

pub struct Bf16Pairs;

impl Layout for Bf16Pairs {
    const VECTORS_A_STEP: usize = 2;

    fn panel_vectors(inputs: usize) -> usize {
        2 * Self::row_words(inputs)
    }

    fn write(_: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        let panel = cast_slice_mut::<_, [bf16; 2]>(panel);
        for (input, weight) in weights.iter().enumerate() {
            panel[column.in_two(input / 2 * 2)][input % 2] = bf16::from_f32(*weight);
        }
    }

    fn read(_: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        let panel = cast_slice::<_, [bf16; 2]>(panel);
        for (input, weight) in weights.iter_mut().enumerate() {
            *weight = panel[column.in_two(input / 2 * 2)][input % 2].to_f32();
        }
    }

    fn row_words(inputs: usize) -> usize {
        inputs.div_ceil(2).next_multiple_of(SIDE)
    }

    #[inline(always)]
    fn encode(_: &Traits, row: &[f32], words: &mut [i32]) {
        words[row.len() / 2..].fill(0);
        bf16::narrow(row, cast_slice_mut(words));
    }

    #[inline(always)]
    fn tile<U: Units, const ROWS: usize>(
        units: U,
        panel: &[Ints<U::Simd>],
        rows: [&[i32]; ROWS],
        prefetch: &mut Prefetch,
    ) -> Sums<U::Simd, ROWS> {
        assert!(U::HAS_BF16);
        let simd = units.simd();
        let (pairs, _) = panel.as_chunks::<2>();
        let rows = parts_of(rows, 0, pairs.len());
        let mut sums = simd.zeros();
        for (pair, weights) in pairs.iter().enumerate() {
            prefetch.step(simd);
            for (row, [a, b]) in rows.iter().zip(&mut sums) {
                // SAFETY: the rows are as long as the pairs.
                let values = simd.splat_i32s(unsafe { *row.get_unchecked(pair) });
                *a = units.add_bf16_pairs(*a, values, weights[0]);
                *b = units.add_bf16_pairs(*b, values, weights[1]);
            }
        }
        sums
    }
}

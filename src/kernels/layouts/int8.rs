//! Weights of 8 bits meet rows of 16, which keeps small values beside a row's outliers. A group has
//! two vectors of scales, and then a vector for each pair of inputs. A row ends with its one scale.

use std::slice::from_ref;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::{
    layout::{Column, Layout},
    rounding::{inverse, largest, rounded},
};
use crate::{
    isa::{Ints, Lanes, Traits, Units},
    tile::{Prefetch, Sums, parts_of},
};

/// This many inputs of one output share a scale. Their sum then fits in 32 bits.
const GROUP: usize = 128;
const GROUP_VECTORS: usize = 2 + GROUP / 2;

pub struct Int8;

impl Layout for Int8 {
    const VECTORS_A_STEP: usize = 1;

    fn panel_vectors(inputs: usize) -> usize {
        2 * inputs.div_ceil(GROUP) + inputs.div_ceil(2)
    }

    #[inline(always)]
    fn write(_: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        let groups = panel.chunks_mut(GROUP_VECTORS * column.lanes);
        for (weights, group) in weights.chunks(GROUP).zip(groups) {
            let scale = largest(weights) / 127.0;
            group[column.in_two(0)] = scale.to_bits();
            let pairs = cast_slice_mut::<_, [i8; 2]>(group);
            for (input, weight) in weights.iter().enumerate() {
                pairs[column.in_halves(2 + input / 2)][input % 2] =
                    rounded(weight / scale.max(f32::MIN_POSITIVE)) as i8;
            }
        }
    }

    fn read(_: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        let groups = panel.chunks(GROUP_VECTORS * column.lanes);
        for (weights, group) in weights.chunks_mut(GROUP).zip(groups) {
            let scale = f32::from_bits(group[column.in_two(0)]);
            let pairs = cast_slice::<_, [i8; 2]>(group);
            for (input, weight) in weights.iter_mut().enumerate() {
                *weight = scale * f32::from(pairs[column.in_halves(2 + input / 2)][input % 2]);
            }
        }
    }

    fn row_words(inputs: usize) -> usize {
        inputs.div_ceil(2) + 1
    }

    /// What pads a row meets a weight of zero.
    #[inline(always)]
    fn encode(_: &Traits, row: &[f32], words: &mut [i32]) {
        let scale = largest(row) / f32::from(i16::MAX - 1);
        words[words.len() - 1] = cast(scale);
        let inverse = inverse(scale);
        for (narrow, value) in cast_slice_mut::<_, i16>(words).iter_mut().zip(row) {
            *narrow = rounded(value * inverse) as i16;
        }
    }

    #[inline(always)]
    fn tile<U: Units, const ROWS: usize>(
        units: U,
        panel: &[Ints<U::Simd>],
        rows: [&[i32]; ROWS],
        prefetch: &mut Prefetch,
    ) -> Sums<U::Simd, ROWS> {
        let simd = units.simd();
        let mut totals = simd.zeros();
        for (index, group) in panel.chunks(GROUP_VECTORS).enumerate() {
            let (scales, pairs) = group.split_at(2);
            let rows = parts_of(rows, index * GROUP / 2, pairs.len());
            let mut sums = simd.zeros::<ROWS, _>();
            for (pair, packed) in pairs.iter().enumerate() {
                prefetch.step(simd);
                let (first, second) = cast_slice(from_ref(packed)).split_at(2 * U::LANES);
                let weights = [simd.load_i8(first), simd.load_i8(second)];
                for (row, [a, b]) in rows.iter().zip(&mut sums) {
                    // SAFETY: the rows are as long as the pairs.
                    let values = simd.splat_i32s(unsafe { *row.get_unchecked(pair) });
                    *a = units.add_pairs(*a, values, weights[0]);
                    *b = units.add_pairs(*b, values, weights[1]);
                }
            }
            for (sums, [a, b]) in sums.iter().zip(&mut totals) {
                *a = simd.mul_add_e_f32s(simd.to_floats(sums[0]), cast(scales[0]), *a);
                *b = simd.mul_add_e_f32s(simd.to_floats(sums[1]), cast(scales[1]), *b);
            }
        }
        for (row, [a, b]) in rows.iter().zip(&mut totals) {
            let scale = simd.splat_bits(row[row.len() - 1]);
            *a = simd.mul_f32s(*a, scale);
            *b = simd.mul_f32s(*b, scale);
        }
        totals
    }
}

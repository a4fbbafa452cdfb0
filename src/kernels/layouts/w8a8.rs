//! Weights and rows in 8 bits, each with a scale for every group. A panel's group has two vectors
//! of scales, and then two for each four inputs. A row's has its scale, what takes the weights'
//! offset out of a sum, and its bytes.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::{
    layout::{Column, Layout},
    rounding::{largest, largest_pair, to_bytes},
};
use crate::{
    isa::{Ints, Lanes, Traits, Units},
    tile::{Prefetch, Sums, parts_of},
};

/// With twice as many, one outlier costs a short text too much of its accuracy.
const GROUP: usize = 64;
const GROUP_VECTORS: usize = 2 + GROUP / 2;
const GROUP_WORDS: usize = 2 + GROUP / 4;

pub struct W8a8;

/// An even number.
fn quads(inputs: usize) -> usize {
    inputs.next_multiple_of(8) / 4
}

impl Layout for W8a8 {
    const VECTORS_A_STEP: usize = 2;
    const NARROW_ROWS: usize = 4;

    fn panel_vectors(inputs: usize) -> usize {
        2 * inputs.div_ceil(GROUP) + 2 * quads(inputs)
    }

    #[inline(always)]
    fn write(isa: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        let groups = panel.chunks_mut(GROUP_VECTORS * column.lanes);
        for (weights, group) in weights.chunks(GROUP).zip(groups) {
            let scale = largest(weights) / 127.0;
            group[column.in_two(0)] = scale.to_bits();
            let mut words = [0_u32; GROUP / 4];
            to_bytes(weights, scale, cast_slice_mut(&mut words));
            for (quad, word) in words[..quads(weights.len())].iter().enumerate() {
                group[column.in_two(2 + 2 * quad)] = word ^ cast::<_, u32>([isa.byte_offset; 4]);
            }
        }
    }

    fn read(isa: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        let groups = panel.chunks(GROUP_VECTORS * column.lanes);
        for (weights, group) in weights.chunks_mut(GROUP).zip(groups) {
            let scale = f32::from_bits(group[column.in_two(0)]);
            let quads = cast_slice::<_, [u8; 4]>(group);
            for (input, weight) in weights.iter_mut().enumerate() {
                let byte = quads[column.in_two(2 + input / 4 * 2)][input % 4] ^ isa.byte_offset;
                *weight = scale * f32::from(byte as i8);
            }
        }
    }

    fn row_words(inputs: usize) -> usize {
        2 * inputs.div_ceil(GROUP) + quads(inputs)
    }

    #[inline(always)]
    fn encode(isa: &Traits, row: &[f32], words: &mut [i32]) {
        for (values, group) in row.chunks(GROUP).zip(words.chunks_mut(GROUP_WORDS)) {
            // Two magnitudes that round to 128 together cannot overflow, even with weights of 255.
            let scale = if isa.saturates { largest_pair(values) } else { largest(values) } / 127.0;
            let sum = to_bytes(values, scale, cast_slice_mut(&mut group[2..]));
            group[0] = cast(scale);
            group[1] = sum.wrapping_mul(-i32::from(isa.byte_offset));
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
            let (scales, weights) = group.split_at(2);
            let (weights, _) = weights.as_chunks::<2>();
            let rows = parts_of(rows, index * GROUP_WORDS, 2 + weights.len());
            let sums = units.sum_quads::<ROWS, false>(
                parts_of(rows, 2, weights.len()),
                #[inline(always)]
                |quad| {
                    prefetch.step(simd);
                    weights[quad]
                },
            );
            for ((row, sums), totals) in rows.iter().zip(sums).zip(&mut totals) {
                for half in 0..2 {
                    let sum = simd.to_floats(simd.add_i32s(sums[half], simd.splat_i32s(row[1])));
                    let scale = simd.mul_f32s(simd.splat_bits(row[0]), cast(scales[half]));
                    totals[half] = simd.mul_add_e_f32s(sum, scale, totals[half]);
                }
            }
        }
        totals
    }
}

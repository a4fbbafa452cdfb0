//! Weights and rows in 8 bits, each with a scale for every group. A panel's group has two vectors
//! of scales, and then two for each four inputs. A row's has its scale, what takes the weights'
//! offset out of a sum, and its bytes.

use bytemuck::{cast, cast_slice};
use pulp::Simd;

use super::{
    layout::{Column, Layout},
    rounding::{in_groups, largest, largest_four, to_quads},
};
use crate::{
    isa::{Ints, Lanes, Traits, Units},
    tile::{Prefetch, Sums, parts_of},
};

/// With twice as many, one outlier costs a short text too much of its accuracy.
const GROUP: usize = 64;
const QUADS: usize = GROUP / 4;
const GROUP_VECTORS: usize = 2 + 2 * QUADS;
const GROUP_WORDS: usize = 2 + QUADS;

pub struct W8a8;

impl Layout for W8a8 {
    const VECTORS_A_STEP: usize = 2;
    const NARROW_ROWS: usize = 4;
    const SATURATING_ROWS: usize = 6;

    fn panel_vectors(inputs: usize) -> usize {
        inputs.div_ceil(GROUP) * GROUP_VECTORS
    }

    #[inline(always)]
    fn write(isa: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        in_groups::<QUADS>(
            weights,
            #[inline(always)]
            |index, weights| {
                let group = &mut panel[index * GROUP_VECTORS * column.lanes..];
                let scale = largest(weights.as_flattened()) / 127.0;
                group[column.in_two(0)] = scale.to_bits();
                let (quads, _) = to_quads(weights, scale);
                for (quad, word) in quads.into_iter().enumerate() {
                    group[column.in_two(2 + 2 * quad)] =
                        word as u32 ^ u32::from_ne_bytes([isa.byte_offset; 4]);
                }
            },
        );
    }

    fn read(isa: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        let groups = panel.chunks(GROUP_VECTORS * column.lanes);
        for (weights, group) in weights.chunks_mut(GROUP).zip(groups) {
            let scale = f32::from_bits(group[column.in_two(0)]);
            let quads = cast_slice::<_, [u8; 4]>(group);
            for (input, weight) in weights.iter_mut().enumerate() {
                let byte =
                    quads[column.in_two(2 + input % QUADS * 2)][input / QUADS] ^ isa.byte_offset;
                *weight = scale * f32::from(byte as i8);
            }
        }
    }

    fn row_words(inputs: usize) -> usize {
        inputs.div_ceil(GROUP) * GROUP_WORDS
    }

    #[inline(always)]
    fn encode(isa: &Traits, row: &[f32], words: &mut [i32]) {
        let (groups, _) = words.as_chunks_mut::<GROUP_WORDS>();
        in_groups::<QUADS>(
            row,
            #[inline(always)]
            |index, values| {
                // Four magnitudes then round to 128 at the most, and with weights of 255 that still fits.
                let scale = if isa.saturates {
                    largest_four(values) / 126.0
                } else {
                    largest(values.as_flattened()) / 127.0
                };
                let (quads, sum) = to_quads(values, scale);
                groups[index][0] = cast(scale);
                groups[index][1] = sum.wrapping_mul(-i32::from(isa.byte_offset));
                groups[index][2..].copy_from_slice(&quads);
            },
        );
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
        let (groups, _) = panel.as_chunks::<GROUP_VECTORS>();
        let rows = parts_of(rows, 0, groups.len() * GROUP_WORDS);
        for (index, group) in groups.iter().enumerate() {
            let (scales, weights) = group.split_at(2);
            let (weights, _) = weights.as_chunks::<2>();
            let rows = parts_of(rows, index * GROUP_WORDS, GROUP_WORDS);
            let sums = units.sum_quads::<ROWS, false>(
                parts_of(rows, 2, QUADS),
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

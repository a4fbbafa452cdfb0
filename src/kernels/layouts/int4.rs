//! Weights of 4 bits meet rows of 8. A weight is `least + step * level`, and a group has its own
//! `least` and `step`, in BF16. A panel's group has two vectors of those, and then one for each four
//! inputs, whose bytes each serve two outputs. A row's has its scale, its sum, and its bytes.

use bytemuck::{cast, cast_slice};
use half::bf16;
use pulp::Simd;

use super::{
    layout::{Column, Layout},
    rounding::{in_groups, inverse, largest, rounded, to_quads},
};
use crate::{
    isa::{Ints, Lanes, Traits, Units},
    tile::{Prefetch, Sums, parts_of},
};

const GROUP: usize = 32;
const QUADS: usize = GROUP / 4;
/// The vectors of a panel's group, and the words of a row's.
const GROUP_LENGTH: usize = 2 + QUADS;
/// More rounds of fitting gain almost nothing.
const FITS: usize = 4;
/// The fit measures weights in this many parts of a step.
const TICKS: f32 = 256.0;

pub struct Int4;

#[derive(Clone, Copy)]
struct Grid {
    step: f32,
    least: f32,
}

/// Turns a float's bits into a number with the same order, and back. A NaN lies beyond all others.
#[inline(always)]
fn in_order(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

impl Grid {
    /// From the weights' range, and then by least squares, which may give up the outermost a little.
    /// It adds and compares whole numbers, since the compiler vectorises only those in any order.
    #[inline(always)]
    fn fit(weights: &[f32; GROUP]) -> Self {
        let mut ends = [i32::MAX, i32::MIN];
        for weight in weights {
            ends = [ends[0].min(in_order(cast(*weight))), ends[1].max(in_order(cast(*weight)))];
        }
        let [least, most]: [f32; 2] = cast(ends.map(in_order));
        let tick = (most - least) / (15.0 * TICKS);
        let mut ticks = [0.0; GROUP];
        for (ticks, weight) in ticks.iter_mut().zip(weights) {
            *ticks = (weight - least) * inverse(tick);
        }
        let mean = |sum: i32| sum as f32 / GROUP as f32;
        let mut grid = Self { step: TICKS, least: 0.0 };
        for _ in 0..FITS {
            let mut sums = [0_i32; 4];
            for &ticks in &ticks {
                let level = grid.level(ticks);
                let ticks = rounded(ticks);
                let terms = [level, ticks, level.wrapping_mul(level), level.wrapping_mul(ticks)];
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum = sum.wrapping_add(term);
                }
            }
            let [level, ticks, square, product] = sums.map(mean);
            let step = (product - level * ticks) * inverse(square - level * level);
            grid = Self { step, least: ticks - step * level };
        }
        let narrow = |value| bf16::from_f32(value).to_f32();
        Self { step: narrow(tick * grid.step), least: narrow(least + tick * grid.least) }
    }

    #[inline(always)]
    fn level(self, weight: f32) -> i32 {
        rounded(((weight - self.least) * inverse(self.step)).clamp(0.0, 15.0))
    }

    #[inline(always)]
    fn levels(self, weights: &[f32; GROUP]) -> [f32; GROUP] {
        let mut levels = [0.0; GROUP];
        for (level, weight) in levels.iter_mut().zip(weights) {
            *level = self.level(*weight) as f32;
        }
        levels
    }
}

impl Layout for Int4 {
    const VECTORS_A_STEP: usize = 2;
    const NARROW_ROWS: usize = 4;

    fn panel_vectors(inputs: usize) -> usize {
        inputs.div_ceil(GROUP) * GROUP_LENGTH
    }

    #[inline(always)]
    fn write(_: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        let groups = panel.chunks_mut(GROUP_LENGTH * column.lanes);
        for (given, group) in weights.chunks(GROUP).zip(groups) {
            // What pads a group meets values of zero.
            let weights = given
                .try_into()
                .unwrap_or_else(|_| std::array::from_fn(|index| given[index % given.len()]));
            let grid = Grid::fit(&weights);
            group[column.in_two(0)] = cast([grid.step, grid.least].map(bf16::from_f32));
            let (quads, _) = to_quads::<QUADS>(&cast(grid.levels(&weights)), 1.0);
            for (quad, word) in quads.into_iter().enumerate() {
                group[column.in_one(2 + quad)] |= (word as u32 & 0x0f0f_0f0f) << (4 * column.half);
            }
        }
    }

    fn read(_: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        let groups = panel.chunks(GROUP_LENGTH * column.lanes);
        for (weights, group) in weights.chunks_mut(GROUP).zip(groups) {
            let [step, least] = cast::<_, [bf16; 2]>(group[column.in_two(0)]).map(bf16::to_f32);
            let quads = cast_slice::<_, [u8; 4]>(group);
            for (input, weight) in weights.iter_mut().enumerate() {
                let level =
                    quads[column.in_one(2 + input % QUADS)][input / QUADS] >> (4 * column.half);
                *weight = least + step * f32::from(level & 15);
            }
        }
    }

    fn row_words(inputs: usize) -> usize {
        inputs.div_ceil(GROUP) * GROUP_LENGTH
    }

    #[inline(always)]
    fn encode(_: &Traits, row: &[f32], words: &mut [i32]) {
        let (groups, _) = words.as_chunks_mut::<GROUP_LENGTH>();
        in_groups::<QUADS>(
            row,
            #[inline(always)]
            |index, values| {
                let scale = largest(values.as_flattened()) / 127.0;
                let (quads, sum) = to_quads(values, scale);
                groups[index][0] = cast(scale);
                groups[index][1] = cast(scale * sum as f32);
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
        let (groups, _) = panel.as_chunks::<GROUP_LENGTH>();
        let rows = parts_of(rows, 0, panel.len());
        let mut totals = simd.zeros();
        for (index, group) in groups.iter().enumerate() {
            let rows = parts_of(rows, index * GROUP_LENGTH, GROUP_LENGTH);
            for _ in 0..GROUP_LENGTH / Self::VECTORS_A_STEP {
                prefetch.step(simd);
            }
            let sums = units.sum_quads::<ROWS, true>(
                parts_of(rows, 2, QUADS),
                #[inline(always)]
                |quad| simd.split_nibbles(group[2 + quad]),
            );
            for half in 0..2 {
                let [step, least] = simd.split_bf16(group[half]);
                for ((row, sums), totals) in rows.iter().zip(&sums).zip(&mut totals) {
                    let sum = simd.mul_f32s(simd.to_floats(sums[half]), step);
                    let total = simd.mul_add_e_f32s(least, simd.splat_bits(row[1]), totals[half]);
                    totals[half] = simd.mul_add_e_f32s(sum, simd.splat_bits(row[0]), total);
                }
            }
        }
        totals
    }
}

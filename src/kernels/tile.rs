//! The innermost loops: up to six rows against one panel, with every sum in a register. Each
//! output is summed in the order of its inputs, so it has the same bits in a batch of any size.

use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice};

use crate::{lanes::Lanes, packed::GROUP, threads::Shared};

type Sums<S> = [<S as pulp::Simd>::f32s; 2];

/// One panel, with the rows that it is multiplied by.
pub trait Panel<S: Lanes> {
    fn tile<const ROWS: usize>(&self, simd: S, first_row: usize) -> [Sums<S>; ROWS];
}

/// Where a panel's results go.
pub struct Target<'a, S: Lanes> {
    pub matrix: &'a Shared<'a, f32>,
    /// Fewer than the panel's, at the end of a matrix.
    pub columns: Range<usize>,
    pub bias: Sums<S>,
}

/// # Safety
/// Nothing else may be using the target's columns of these rows.
#[inline(always)]
pub unsafe fn run<S: Lanes>(
    simd: S,
    panel: &impl Panel<S>,
    rows: Range<usize>,
    target: &Target<'_, S>,
) {
    let mut first = rows.start;
    while first < rows.end {
        // Two tiles of four keep more sums busy than one of six and one of two.
        let count = match rows.end - first {
            7 | 8 => 4,
            left => left.min(6),
        };
        // SAFETY: the caller has promised it.
        unsafe {
            match count {
                1 => store(simd, &panel.tile::<1>(simd, first), first, target),
                2 => store(simd, &panel.tile::<2>(simd, first), first, target),
                3 => store(simd, &panel.tile::<3>(simd, first), first, target),
                4 => store(simd, &panel.tile::<4>(simd, first), first, target),
                5 => store(simd, &panel.tile::<5>(simd, first), first, target),
                _ => store(simd, &panel.tile::<6>(simd, first), first, target),
            }
        }
        first += count;
    }
}

/// # Safety
/// As for [`run`].
#[inline(always)]
unsafe fn store<S: Lanes, const ROWS: usize>(
    simd: S,
    sums: &[Sums<S>; ROWS],
    first: usize,
    target: &Target<'_, S>,
) {
    for (row, [a, b]) in sums.iter().enumerate() {
        let whole = [simd.add_f32s(*a, target.bias[0]), simd.add_f32s(*b, target.bias[1])];
        let whole: &[f32] = cast_slice(&whole);
        // SAFETY: the caller has promised it.
        let place = unsafe { target.matrix.part(first + row, target.columns.clone()) };
        // The usual length is known when this is compiled, which makes its copy two stores.
        if place.len() == whole.len() {
            place.copy_from_slice(whole);
        } else {
            place.copy_from_slice(&whole[..place.len()]);
        }
    }
}

pub const FP32: u8 = 0;
pub const BF16: u8 = 1;
pub const FP16: u8 = 2;

pub struct Floats<'a, S: Lanes, const STORAGE: u8> {
    pub weights: &'a [S::u32s],
    /// How many vectors after the one in use are asked of the memory.
    pub ahead: usize,
    pub rows: &'a [f32],
    pub row_stride: usize,
}

impl<S: Lanes, const STORAGE: u8> Panel<S> for Floats<'_, S, STORAGE> {
    #[inline(always)]
    fn tile<const ROWS: usize>(&self, simd: S, first_row: usize) -> [Sums<S>; ROWS] {
        let vectors = if STORAGE == FP32 { 2 } else { 1 };
        let depth = self.weights.len() / vectors;
        let mut rows = [&[][..]; ROWS];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &self.rows[(first_row + index) * self.row_stride..][..depth];
        }
        let mut sums = [[S::f32s::zeroed(); 2]; ROWS];
        for (input, packed) in (0..depth).zip(self.weights.chunks_exact(vectors)) {
            simd.prefetch(packed.as_ptr().wrapping_add(self.ahead));
            let weights = match STORAGE {
                FP32 => [cast(packed[0]), cast(packed[vectors - 1])],
                BF16 => simd.widen_bf16(&packed[0]),
                _ => simd.widen_f16(&packed[0]),
            };
            for (row, [a, b]) in rows.iter().zip(&mut sums) {
                let value = simd.splat_f32s(row[input]);
                *a = simd.mul_add_e_f32s(value, weights[0], *a);
                *b = simd.mul_add_e_f32s(value, weights[1], *b);
            }
        }
        sums
    }
}

/// Weights of 8 bits meet rows of 16, which keeps small values beside a row's outliers.
pub struct Integers<'a, S: Lanes> {
    pub weights: &'a [S::u32s],
    pub ahead: usize,
    /// For each group.
    pub scales: &'a [f32],
    /// Each is a pair of inputs.
    pub rows: &'a [i32],
    pub row_scales: &'a [f32],
}

impl<S: Lanes> Panel<S> for Integers<'_, S> {
    #[inline(always)]
    fn tile<const ROWS: usize>(&self, simd: S, first_row: usize) -> [Sums<S>; ROWS] {
        let depth = self.weights.len();
        let (scales, _) = S::as_simd_f32s(self.scales);
        let mut totals = [[S::f32s::zeroed(); 2]; ROWS];
        let groups = self.weights.chunks(GROUP / 2).zip(scales.chunks_exact(2));
        for (group, (weights, scales)) in groups.enumerate() {
            let mut sums = [[S::i32s::zeroed(); 2]; ROWS];
            let mut rows = [&[][..]; ROWS];
            for (index, row) in rows.iter_mut().enumerate() {
                *row =
                    &self.rows[(first_row + index) * depth + group * GROUP / 2..][..weights.len()];
            }
            for (pair, packed) in weights.iter().enumerate() {
                simd.prefetch(std::ptr::from_ref(packed).wrapping_add(self.ahead));
                let weights = simd.widen_pairs(packed);
                for (row, [a, b]) in rows.iter().zip(&mut sums) {
                    let values = simd.splat_i32s(row[pair]);
                    *a = simd.add_pair_products(*a, values, weights[0]);
                    *b = simd.add_pair_products(*b, values, weights[1]);
                }
            }
            for (sums, [a, b]) in sums.iter().zip(&mut totals) {
                *a = simd.mul_add_e_f32s(simd.to_floats(sums[0]), scales[0], *a);
                *b = simd.mul_add_e_f32s(simd.to_floats(sums[1]), scales[1], *b);
            }
        }
        for (index, [a, b]) in totals.iter_mut().enumerate() {
            let scale = simd.splat_f32s(self.row_scales[first_row + index]);
            *a = simd.mul_f32s(*a, scale);
            *b = simd.mul_f32s(*b, scale);
        }
        totals
    }
}

//! The multipliers of narrow numbers, which CPUs of one width differ in. The default bodies are
//! plain-code twins of the instructions.

use std::slice::{from_mut, from_ref};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use pulp::Simd;

use super::lanes::{Floats, Ints, Lanes};

/// Work that is compiled for each instruction set. `run` and all that it calls must be inlined.
pub trait Kernel {
    /// Otherwise it is compiled only once for each width.
    const USES_UNITS: bool = false;

    fn run<U: Units>(self, units: U);
}

/// Each lane of `sums` takes in the same lane of `a` and of `b`.
#[inline(always)]
fn by_lane<Sums: Pod, Sum: Pod, Vector: Pod, Lane: Pod>(
    mut sums: Sums,
    [a, b]: [Vector; 2],
    each: impl Fn(Sum, Lane, Lane) -> Sum,
) -> Sums {
    let a = cast_slice(from_ref(&a));
    let b = cast_slice(from_ref(&b));
    for (lane, sum) in cast_slice_mut(from_mut(&mut sums)).iter_mut().enumerate() {
        *sum = each(*sum, a[lane], b[lane]);
    }
    sums
}

/// The compiler would leave a check of bounds in the innermost loops.
#[inline(always)]
pub fn common_length<T, const ROWS: usize>(rows: [&[T]; ROWS]) -> usize {
    assert!(rows.iter().all(|row| row.len() == rows[0].len()));
    rows[0].len()
}

pub trait Units: Copy {
    type Simd: Lanes;
    const NAME: &'static str;
    const LANES: usize = <Self::Simd as Simd>::F32_LANES;
    /// How many rows a tile can have, with two sums for each in the registers.
    const ROWS: usize = if <Self::Simd as Lanes>::REGISTERS > 16 { 8 } else { 6 };
    /// Added to a weight of 8 bits, where the instruction wants it unsigned.
    const BYTE_OFFSET: u8 = 128;
    /// Whether four products of bytes are added in 16 bits: the same half of two neighbouring quads.
    const SATURATES: bool = false;
    const HAS_BF16: bool = false;

    fn simd(self) -> Self::Simd;

    /// Adds to each lane the products of its two BF16 numbers, the upper ones first.
    #[inline(always)]
    fn add_bf16_pairs(
        self,
        sums: Floats<Self::Simd>,
        a: Ints<Self::Simd>,
        b: Ints<Self::Simd>,
    ) -> Floats<Self::Simd> {
        let simd = self.simd();
        let [a_low, a_high] = simd.split_bf16(a);
        let [b_low, b_high] = simd.split_bf16(b);
        simd.mul_add_e_f32s(a_low, b_low, simd.mul_add_e_f32s(a_high, b_high, sums))
    }

    /// Adds to each lane the products of its two 16-bit numbers.
    #[inline(always)]
    fn add_pairs(
        self,
        sums: Ints<Self::Simd>,
        a: Ints<Self::Simd>,
        b: Ints<Self::Simd>,
    ) -> Ints<Self::Simd> {
        by_lane(sums, [a, b], |sum: i32, a: [i16; 2], b| {
            sum + i32::from(a[0]) * i32::from(b[0]) + i32::from(a[1]) * i32::from(b[1])
        })
    }

    /// Adds to each lane the products of its four bytes. The values are signed.
    #[inline(always)]
    fn add_quads(
        self,
        sums: Ints<Self::Simd>,
        weights: Ints<Self::Simd>,
        values: Ints<Self::Simd>,
    ) -> Ints<Self::Simd> {
        by_lane(sums, [weights, values], |mut sum: i32, weights: [i8; 4], values| {
            for (weight, value) in weights.into_iter().zip(values) {
                let weight =
                    if Self::BYTE_OFFSET == 0 { weight.into() } else { weight as u8 as i32 };
                sum += weight * i32::from(value);
            }
            sum
        })
    }

    /// For weights of 4 bits, up to eight times in a row. [`Self::end_small_quads`] must follow.
    #[inline(always)]
    fn add_small_quads(
        self,
        sums: Ints<Self::Simd>,
        weights: Ints<Self::Simd>,
        values: Ints<Self::Simd>,
    ) -> Ints<Self::Simd> {
        self.add_quads(sums, weights, values)
    }

    #[inline(always)]
    fn end_small_quads(self, sums: Ints<Self::Simd>) -> Ints<Self::Simd> {
        sums
    }

    /// Each row's quads, an even number of them, times two vectors of weights for each.
    #[inline(always)]
    fn sum_quads<const ROWS: usize, const IS_SMALL: bool>(
        self,
        rows: [&[i32]; ROWS],
        weights: impl FnMut(usize) -> [Ints<Self::Simd>; 2],
    ) -> [[Ints<Self::Simd>; 2]; ROWS] {
        sum_quads_singly::<Self, ROWS, IS_SMALL>(self, rows, weights)
    }
}

#[inline(always)]
pub(super) fn sum_quads_singly<U: Units, const ROWS: usize, const IS_SMALL: bool>(
    units: U,
    rows: [&[i32]; ROWS],
    mut weights: impl FnMut(usize) -> [Ints<U::Simd>; 2],
) -> [[Ints<U::Simd>; 2]; ROWS] {
    let mut sums = units.simd().zeros();
    for quad in 0..common_length(rows) {
        let weights = weights(quad);
        for (row, sums) in rows.iter().zip(&mut sums) {
            // SAFETY: the rows have this length.
            let values = units.simd().splat_i32s(unsafe { *row.get_unchecked(quad) });
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = match IS_SMALL {
                    true => units.add_small_quads(*sum, weights, values),
                    false => units.add_quads(*sum, weights, values),
                };
            }
        }
    }
    if IS_SMALL {
        for [a, b] in &mut sums {
            *a = units.end_small_quads(*a);
            *b = units.end_small_quads(*b);
        }
    }
    sums
}

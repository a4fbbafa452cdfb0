//! Floats that meet rows in FP32, and so lose nothing.

use std::slice::from_ref;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::layout::{Column, Layout};
use crate::{
    isa::{Floats, Ints, Lanes, Traits, Units},
    tile::{DoubleSums, Prefetch, Sums, accumulate, parts_of},
};

/// Two panels outgrow the first cache, and the CPU does not bring them soon enough by itself.
const INPUTS_AHEAD: usize = 16;

pub struct Fp32;
/// A lane has a weight of the first vector in its low half, and one of the second above it.
pub struct Bf16;
pub struct Fp16;

/// How a panel keeps the weights of one input.
pub trait Format {
    const VECTORS: usize;

    fn put(weight: f32, input: usize, column: Column, panel: &mut [u32]);

    fn get(input: usize, column: Column, panel: &[u32]) -> f32;

    fn widen<S: Lanes>(simd: S, vectors: &[Ints<S>]) -> [Floats<S>; 2];
}

impl Format for Fp32 {
    const VECTORS: usize = 2;

    #[inline(always)]
    fn put(weight: f32, input: usize, column: Column, panel: &mut [u32]) {
        panel[column.in_two(2 * input)] = weight.to_bits();
    }

    fn get(input: usize, column: Column, panel: &[u32]) -> f32 {
        f32::from_bits(panel[column.in_two(2 * input)])
    }

    #[inline(always)]
    fn widen<S: Lanes>(_: S, vectors: &[Ints<S>]) -> [Floats<S>; 2] {
        [cast(vectors[0]), cast(vectors[1])]
    }
}

impl Format for Bf16 {
    const VECTORS: usize = 1;

    #[inline(always)]
    fn put(weight: f32, input: usize, column: Column, panel: &mut [u32]) {
        cast_slice_mut::<_, [bf16; 2]>(panel)[column.in_one(input)][column.half] =
            bf16::from_f32(weight);
    }

    fn get(input: usize, column: Column, panel: &[u32]) -> f32 {
        cast_slice::<_, [bf16; 2]>(panel)[column.in_one(input)][column.half].to_f32()
    }

    #[inline(always)]
    fn widen<S: Lanes>(simd: S, vectors: &[Ints<S>]) -> [Floats<S>; 2] {
        simd.split_bf16(vectors[0])
    }
}

impl Format for Fp16 {
    const VECTORS: usize = 1;

    #[inline(always)]
    fn put(weight: f32, input: usize, column: Column, panel: &mut [u32]) {
        cast_slice_mut(panel)[column.in_halves(input)] = f16::from_f32(weight);
    }

    fn get(input: usize, column: Column, panel: &[u32]) -> f32 {
        cast_slice::<_, f16>(panel)[column.in_halves(input)].to_f32()
    }

    #[inline(always)]
    fn widen<S: Lanes>(simd: S, vectors: &[Ints<S>]) -> [Floats<S>; 2] {
        let (first, second) = cast_slice(from_ref(&vectors[0])).split_at(S::F32_LANES);
        [simd.load_f16(first), simd.load_f16(second)]
    }
}

/// # Safety
/// The panel has this input.
#[inline(always)]
unsafe fn weights<F: Format, S: Lanes>(simd: S, panel: &[Ints<S>], input: usize) -> [Floats<S>; 2] {
    let start = input * F::VECTORS;
    // SAFETY: the caller's promise.
    F::widen(simd, unsafe { panel.get_unchecked(start..start + F::VECTORS) })
}

#[inline(always)]
fn as_floats<const ROWS: usize>(rows: [&[i32]; ROWS], inputs: usize) -> [&[f32]; ROWS] {
    let mut floats = [&[][..]; ROWS];
    for (floats, row) in floats.iter_mut().zip(parts_of(rows, 0, inputs)) {
        *floats = cast_slice(row);
    }
    floats
}

impl<F: Format> Layout for F {
    const VECTORS_A_STEP: usize = F::VECTORS;
    const USES_UNITS: bool = false;
    const HAS_DOUBLE_TILE: bool = true;

    fn panel_vectors(inputs: usize) -> usize {
        F::VECTORS * inputs
    }

    fn write(_: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        for (input, weight) in weights.iter().enumerate() {
            F::put(*weight, input, column, panel);
        }
    }

    fn read(_: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        for (input, weight) in weights.iter_mut().enumerate() {
            *weight = F::get(input, column, panel);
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
        let mut sums = simd.zeros();
        accumulate(
            simd,
            &mut sums,
            as_floats(rows, panel.len() / F::VECTORS),
            #[inline(always)]
            |input| {
                prefetch.step(simd);
                // SAFETY: the rows are as long as the weights.
                unsafe { weights::<F, _>(simd, panel, input) }
            },
        );
        sums
    }

    #[inline(always)]
    fn double_tile<U: Units, const ROWS: usize>(
        units: U,
        [first, second]: [&[Ints<U::Simd>]; 2],
        rows: [&[i32]; ROWS],
        mut sums: DoubleSums<U::Simd, ROWS>,
        prefetch: &mut Prefetch,
    ) -> DoubleSums<U::Simd, ROWS> {
        let simd = units.simd();
        accumulate(
            simd,
            &mut sums,
            as_floats(rows, first.len().min(second.len()) / F::VECTORS),
            #[inline(always)]
            |input| {
                prefetch.step(simd);
                for vector in 0..F::VECTORS {
                    let ahead = (input + INPUTS_AHEAD) * F::VECTORS + vector;
                    simd.prefetch_near(first.as_ptr().wrapping_add(ahead));
                    simd.prefetch_near(second.as_ptr().wrapping_add(ahead));
                }
                // SAFETY: the rows are as long as the weights.
                let [[a, b], [c, d]] = unsafe {
                    [weights::<F, _>(simd, first, input), weights::<F, _>(simd, second, input)]
                };
                [a, b, c, d]
            },
        );
        sums
    }
}

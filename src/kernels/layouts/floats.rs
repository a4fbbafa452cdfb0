//! Floats that meet rows in FP32, and so lose nothing.

use std::slice::from_ref;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::layout::{Column, Layout};
use crate::{
    isa::{Floats, Ints, Lanes, Traits, Units},
    tile::{Prefetch, Sums, accumulate, parts_of},
};

pub struct Fp32;
/// A lane has a weight of the first vector in its low half, and one of the second above it.
pub struct Bf16;
pub struct Fp16;

#[inline(always)]
fn tile<S: Lanes, T, const ROWS: usize>(
    simd: S,
    by_input: &[T],
    rows: [&[i32]; ROWS],
    prefetch: &mut Prefetch,
    widen: impl Fn(&T) -> [Floats<S>; 2],
) -> Sums<S, ROWS> {
    let mut floats = [&[][..]; ROWS];
    for (floats, row) in floats.iter_mut().zip(parts_of(rows, 0, by_input.len())) {
        *floats = cast_slice(row);
    }
    let mut sums = simd.zeros();
    accumulate(
        simd,
        &mut sums,
        floats,
        #[inline(always)]
        |input| {
            prefetch.step(simd);
            // SAFETY: the rows are as long as the weights.
            widen(unsafe { by_input.get_unchecked(input) })
        },
    );
    sums
}

impl Layout for Fp32 {
    const VECTORS_A_STEP: usize = 2;
    const USES_UNITS: bool = false;

    fn panel_vectors(inputs: usize) -> usize {
        2 * inputs
    }

    fn write(_: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        for (input, weight) in weights.iter().enumerate() {
            panel[column.in_two(2 * input)] = weight.to_bits();
        }
    }

    fn read(_: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        for (input, weight) in weights.iter_mut().enumerate() {
            *weight = f32::from_bits(panel[column.in_two(2 * input)]);
        }
    }

    #[inline(always)]
    fn tile<U: Units, const ROWS: usize>(
        units: U,
        panel: &[Ints<U::Simd>],
        rows: [&[i32]; ROWS],
        prefetch: &mut Prefetch,
    ) -> Sums<U::Simd, ROWS> {
        tile(units.simd(), panel.as_chunks::<2>().0, rows, prefetch, |both| cast(*both))
    }
}

impl Layout for Bf16 {
    const VECTORS_A_STEP: usize = 1;
    const USES_UNITS: bool = false;

    fn panel_vectors(inputs: usize) -> usize {
        inputs
    }

    fn write(_: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        let panel = cast_slice_mut::<_, [u16; 2]>(panel);
        for (input, weight) in weights.iter().enumerate() {
            panel[column.in_one(input)][column.half] = bf16::from_f32(*weight).to_bits();
        }
    }

    fn read(_: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        let panel = cast_slice::<_, [u16; 2]>(panel);
        for (input, weight) in weights.iter_mut().enumerate() {
            *weight = bf16::from_bits(panel[column.in_one(input)][column.half]).to_f32();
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
        tile(
            simd,
            panel,
            rows,
            prefetch,
            #[inline(always)]
            |packed| simd.split_bf16(*packed),
        )
    }
}

impl Layout for Fp16 {
    const VECTORS_A_STEP: usize = 1;
    const USES_UNITS: bool = false;

    fn panel_vectors(inputs: usize) -> usize {
        inputs
    }

    fn write(_: &Traits, weights: &[f32], column: Column, panel: &mut [u32]) {
        let panel = cast_slice_mut(panel);
        for (input, weight) in weights.iter().enumerate() {
            panel[column.in_halves(input)] = f16::from_f32(*weight);
        }
    }

    fn read(_: &Traits, panel: &[u32], column: Column, weights: &mut [f32]) {
        let panel = cast_slice::<_, f16>(panel);
        for (input, weight) in weights.iter_mut().enumerate() {
            *weight = panel[column.in_halves(input)].to_f32();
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
        tile(
            simd,
            panel,
            rows,
            prefetch,
            #[inline(always)]
            |packed| {
                let (first, second) = cast_slice(from_ref(packed)).split_at(U::LANES);
                [simd.load_f16(first), simd.load_f16(second)]
            },
        )
    }
}

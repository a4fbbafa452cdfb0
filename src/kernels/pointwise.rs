//! What happens between the products, each in one pass over its rows.

use bytemuck::Zeroable;

use crate::{
    Isa,
    lanes::{Kernel, Lanes},
    packed::ROUNDER,
    threads::spread_over,
};

/// Less than this many values is not worth another thread.
const PIECE: usize = 1 << 14;

/// Within two units in the last place, between about -87 and 88. Unlike the library's, it can be vectorised.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // In two parts, the first of which any whole number multiplies exactly.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let x = x.clamp(-87.0, 88.0);
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = shifted - ROUNDER;
    let rest = twos.mul_add(-LN_2[1], twos.mul_add(-LN_2[0], x));
    let mut series: f32 = 1.0 / 5040.0;
    for term in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, term);
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub(super) fn dot<S: Lanes>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = S::as_simd_f32s(a);
    let (b, b_rest) = S::as_simd_f32s(b);
    let (a, a_odd) = a.as_chunks::<4>();
    let (b, b_odd) = b.as_chunks::<4>();
    let mut sums = [S::f32s::zeroed(); 4];
    for (a, b) in a.iter().zip(b) {
        for index in 0..4 {
            sums[index] = simd.mul_add_e_f32s(a[index], b[index], sums[index]);
        }
    }
    let mut sums = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
    for (a, b) in a_odd.iter().zip(b_odd) {
        sums = simd.mul_add_e_f32s(*a, *b, sums);
    }
    let mut sum = simd.reduce_sum_f32s(sums);
    for (a, b) in a_rest.iter().zip(b_rest) {
        sum += a * b;
    }
    sum
}

/// `sums += share * values`.
#[inline(always)]
pub(super) fn add_share<S: Lanes>(simd: S, sums: &mut [f32], share: f32, values: &[f32]) {
    let (sums, sums_rest) = S::as_mut_simd_f32s(sums);
    let (values, values_rest) = S::as_simd_f32s(values);
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = simd.mul_add_e_f32s(simd.splat_f32s(share), *value, *sum);
    }
    for (sum, value) in sums_rest.iter_mut().zip(values_rest) {
        *sum += share * value;
    }
}

/// Each row is as wide as `weight`.
pub fn rms_norm(isa: Isa, rows: &[f32], weight: &[f32], epsilon: f32, outputs: &mut [f32]) {
    struct Norm<'a>(&'a [f32], &'a [f32], f32, &'a mut [f32]);
    impl Kernel for Norm<'_> {
        #[inline(always)]
        fn run<S: Lanes>(self, simd: S) {
            let Self(rows, weight, epsilon, outputs) = self;
            let width = weight.len();
            for (row, outputs) in rows.chunks_exact(width).zip(outputs.chunks_exact_mut(width)) {
                let scale = 1.0 / (dot(simd, row, row) / row.len() as f32 + epsilon).sqrt();
                for ((output, value), weight) in outputs.iter_mut().zip(row).zip(weight) {
                    *output = value * scale * weight;
                }
            }
        }
    }
    let piece = PIECE.next_multiple_of(weight.len());
    spread_over(outputs, piece, |index, outputs| {
        isa.run(Norm(&rows[index * piece..], weight, epsilon, outputs))
    });
}

/// `gates = silu(gates) * values`.
pub fn gate_with_silu(isa: Isa, gates: &mut [f32], values: &[f32]) {
    struct Gate<'a>(&'a mut [f32], &'a [f32]);
    impl Kernel for Gate<'_> {
        #[inline(always)]
        fn run<S: Lanes>(self, _: S) {
            let Self(gates, values) = self;
            for (gate, value) in gates.iter_mut().zip(values) {
                *gate = *gate / (1.0 + exp(-*gate)) * value;
            }
        }
    }
    spread_over(gates, PIECE, |index, gates| isa.run(Gate(gates, &values[index * PIECE..])));
}

/// Turns the two halves of each head's first `size` values by its token's angles. `waves` are the
/// cosines and the sines, with a row of `size` for each token, and the sines are negative in the
/// first half.
pub fn rotate(isa: Isa, heads: &mut [f32], head_size: usize, size: usize, waves: [&[f32]; 2]) {
    struct Rotate<'a> {
        heads: &'a mut [f32],
        head_size: usize,
        size: usize,
        waves: [&'a [f32]; 2],
    }
    impl Kernel for Rotate<'_> {
        #[inline(always)]
        fn run<S: Lanes>(self, _: S) {
            let Self { heads, head_size, size, waves: [cosines, sines] } = self;
            let width = heads.len() / (cosines.len() / size);
            let half = size / 2;
            for (token, heads) in heads.chunks_exact_mut(width).enumerate() {
                let cosines = &cosines[token * size..][..half];
                let sines = &sines[token * size + half..][..half];
                for head in heads.chunks_exact_mut(head_size) {
                    let (first, second) = head.split_at_mut(half);
                    let pairs = first.iter_mut().zip(second);
                    for (((a, b), cosine), sine) in pairs.zip(cosines).zip(sines) {
                        (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
                    }
                }
            }
        }
    }
    isa.run(Rotate { heads, head_size, size, waves });
}

//! What happens to a row between the products. These are plain loops, which the compiler vectorises.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use crate::isa::Isa;

/// Adding this leaves a float no places after its point, and its low bits hold the whole number.
pub(crate) const ROUNDER: f32 = 12_582_912.0;
/// A sum runs in this many separate lanes, on any CPU.
const SUMS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
}

/// Within two units in the last place, between about -87 and 88.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // In two parts, the first of which any whole number multiplies exactly.
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    let x = x.clamp(-87.0, 88.0);
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let twos = shifted - ROUNDER;
    let rest = twos.mul_add(-LN_2[1], twos.mul_add(-LN_2[0], x));
    let terms = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    polynomial(terms, rest) * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// The highest power comes first.
#[inline(always)]
fn polynomial<const COUNT: usize>(terms: [f32; COUNT], x: f32) -> f32 {
    let mut sum = terms[0];
    for term in &terms[1..] {
        sum = sum.mul_add(x, *term);
    }
    sum
}

/// Two to the power of `x`, between -126 and 127. The terms are a minimax fit, to within 1e-7.
#[inline(always)]
pub(crate) fn exp2(x: f32) -> f32 {
    let shifted = x + (ROUNDER + 127.0);
    let rest = x - (shifted - (ROUNDER + 127.0));
    #[expect(clippy::approx_constant)]
    let terms = [0.001_326_474_2, 0.009_671_522, 0.055_507_34, 0.240_222_42, 0.693_147, 1.0];
    polynomial(terms, rest) * f32::from_bits(shifted.to_bits() << 23)
}

/// The terms are a minimax fit of the logarithm of the normal distribution's tail, which leaves the
/// result within 2e-7.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    let distance = if x.abs() < 6.0 { x.abs() } else { 6.0 };
    let terms = [
        2.657_377_6e-5,
        -7.110_15e-4,
        0.007_885_682,
        -0.053_105_224,
        -0.459_001_8,
        -1.151_127_7,
        -1.0,
    ];
    (-distance).mul_add(exp2(polynomial(terms, distance)), if x < 0.0 { 0.0 } else { x })
}

#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    let inner = 2.0 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI * x * (0.044_715 * x).mul_add(x, 1.0);
    x / (1.0 + exp(-inner))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    1.0 - 2.0 / (1.0 + exp(2.0 * x))
}

#[inline(always)]
pub(crate) fn sum_of(values: &[f32], each: impl Fn(f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<SUMS>();
    let mut lanes = [0.0; SUMS];
    for chunk in chunks {
        for (lane, value) in lanes.iter_mut().zip(chunk) {
            *lane += each(*value);
        }
    }
    // Otherwise the compiler fits the loop above to the last and narrowest of these steps.
    let mut lanes = std::hint::black_box(lanes);
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    rest.iter().fold(lanes[0], |sum, value| sum + each(*value))
}

#[inline(always)]
fn change_each(isa: Isa, values: &mut [f32], change: impl Fn(f32) -> f32) {
    isa.vectorise(
        #[inline(always)]
        || {
            for value in values {
                *value = change(*value);
            }
        },
    );
}

#[inline(always)]
fn join_each(isa: Isa, values: &mut [f32], others: &[f32], join: impl Fn(f32, f32) -> f32) {
    isa.vectorise(
        #[inline(always)]
        || {
            for (value, other) in values.iter_mut().zip(others) {
                *value = join(*value, *other);
            }
        },
    );
}

/// As far as both reach.
pub fn add(isa: Isa, values: &mut [f32], others: &[f32]) {
    join_each(isa, values, others, |a, b| a + b);
}

/// As far as both reach.
pub fn multiply_each(isa: Isa, values: &mut [f32], others: &[f32]) {
    join_each(isa, values, others, |a, b| a * b);
}

/// As far as both reach.
pub fn add_scaled(isa: Isa, values: &mut [f32], others: &[f32], factor: f32) {
    join_each(
        isa,
        values,
        others,
        #[inline(always)]
        |a, b| b.mul_add(factor, a),
    );
}

pub fn scale(isa: Isa, values: &mut [f32], factor: f32) {
    change_each(isa, values, |value| value * factor);
}

/// Minus infinity, which marks a token that does not exist, stays.
pub fn soft_cap(isa: Isa, values: &mut [f32], cap: f32) {
    change_each(
        isa,
        values,
        #[inline(always)]
        |value| if value == f32::NEG_INFINITY { value } else { cap * tanh(value / cap) },
    );
}

/// Leaves what gpt-oss activates in `gates`, and what then multiplies that in `values`.
pub fn clamp_gates(isa: Isa, gates: &mut [f32], values: &mut [f32], limit: f32, slope: f32) {
    isa.vectorise(
        #[inline(always)]
        || {
            for (gate, value) in gates.iter_mut().zip(values) {
                let limited = if *gate > limit { limit } else { *gate };
                *value = (value.clamp(-limit, limit) + 1.0) * limited;
                *gate = slope * limited;
            }
        },
    );
}

pub fn activate(isa: Isa, activation: Activation, values: &mut [f32]) {
    macro_rules! each {
        ($x:ident => $body:expr) => {
            change_each(
                isa,
                values,
                #[inline(always)]
                |$x| $body,
            )
        };
    }
    match activation {
        Activation::Gelu => each!(x => gelu(x)),
        Activation::GeluTanh => each!(x => gelu_tanh(x)),
        Activation::Relu => each!(x => if x < 0.0 { 0.0 } else { x }),
        Activation::Sigmoid => each!(x => 1.0 / (1.0 + exp(-x))),
        Activation::Silu => each!(x => silu(x)),
        Activation::Tanh => each!(x => tanh(x)),
    }
}

/// Of each value less `best`, which none exceeds.
pub fn sum_of_exponentials(isa: Isa, values: &[f32], best: f32) -> f64 {
    /// A float's sum of more would lose their digits.
    const AT_ONCE: usize = 1024;
    let mut total = 0.0;
    isa.vectorise(
        #[inline(always)]
        || {
            for some in values.chunks(AT_ONCE) {
                total += f64::from(sum_of(some, |value| exp(value - best)));
            }
        },
    );
    total
}

/// RMSNorm, or LayerNorm without its bias if `is_centred`.
pub fn normalise(isa: Isa, row: &mut [f32], weight: &[f32], epsilon: f32, is_centred: bool) {
    isa.vectorise(
        #[inline(always)]
        || {
            let count = row.len() as f32;
            let mean = if is_centred { sum_of(row, |value| value) / count } else { 0.0 };
            let variance = sum_of(row, |value| (value - mean) * (value - mean)) / count;
            let scale = 1.0 / (variance + epsilon).sqrt();
            for (value, weight) in row.iter_mut().zip(weight) {
                *value = (*value - mean) * scale * weight;
            }
        },
    );
}

/// Turns each head's first values, in two halves, by angles. `waves` are their cosines, and then
/// their sines.
pub fn rotate(isa: Isa, heads: &mut [f32], head_size: usize, waves: &[f32]) {
    let (cosines, sines) = waves.split_at(waves.len() / 2);
    isa.vectorise(
        #[inline(always)]
        || {
            for head in heads.chunks_exact_mut(head_size) {
                let (first, second) = head.split_at_mut(cosines.len());
                let pairs = first.iter_mut().zip(second);
                for (((a, b), cosine), sine) in pairs.zip(cosines).zip(sines) {
                    (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
                }
            }
        },
    );
}

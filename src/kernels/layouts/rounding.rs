//! From floats to whole numbers with a scale, in loops that can be vectorised.

use crate::pointwise::ROUNDER;

/// The largest magnitude. A NaN beats all, so that it is never rounded away.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    let mut bits = 0;
    for value in values {
        bits = bits.max(value.to_bits() & 0x7fff_ffff);
    }
    f32::from_bits(bits)
}

/// The largest sum of two neighbours' magnitudes.
#[inline(always)]
pub fn largest_pair(values: &[f32]) -> f32 {
    let (pairs, last) = values.as_chunks::<2>();
    let mut bits = largest(last).to_bits();
    for [a, b] in pairs {
        bits = bits.max((a.abs() + b.abs()).to_bits() & 0x7fff_ffff);
    }
    f32::from_bits(bits)
}

#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    1.0 / scale.max(f32::MIN_POSITIVE)
}

/// For a value that fits 16 bits.
#[inline(always)]
pub fn rounded(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Fills `bytes` with the values in steps of `scale`, and then zeros. Returns their sum.
#[inline(always)]
pub fn to_bytes(values: &[f32], scale: f32, bytes: &mut [i8]) -> i32 {
    let inverse = inverse(scale);
    let mut sum = 0_i32;
    for (byte, value) in bytes.iter_mut().zip(values) {
        let whole = rounded(value * inverse);
        *byte = whole as i8;
        sum = sum.wrapping_add(whole);
    }
    if bytes.len() > values.len() {
        bytes[values.len()..].fill(0);
    }
    sum
}

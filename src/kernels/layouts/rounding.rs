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

/// The largest sum of four magnitudes that [`crate::isa::Units::SATURATES`] adds in 16 bits.
#[inline(always)]
pub fn largest_four<const QUADS: usize>(group: &Group<QUADS>) -> f32 {
    let mut pairs = [[0.0; QUADS]; 2];
    for quad in 0..QUADS {
        pairs[0][quad] = group[0][quad].abs() + group[1][quad].abs();
        pairs[1][quad] = group[2][quad].abs() + group[3][quad].abs();
    }
    let mut fours = [0.0; QUADS];
    for (four, [a, b]) in fours.iter_mut().zip(pairs.as_flattened().as_chunks().0) {
        *four = a + b;
    }
    largest(&fours)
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

/// A group's inputs, by the byte of a quad that each becomes. A quad takes one from each quarter,
/// and not four neighbours, so that whole vectors become quads with no shuffle.
pub type Group<const QUADS: usize> = [[f32; QUADS]; 4];

/// The values in steps of `scale`, and the sum of those.
#[inline(always)]
pub fn to_quads<const QUADS: usize>(group: &Group<QUADS>, scale: f32) -> ([i32; QUADS], i32) {
    let inverse = inverse(scale);
    let mut quads = [0; QUADS];
    let mut sum = 0_i32;
    for (quad, word) in quads.iter_mut().enumerate() {
        for (byte, values) in group.iter().enumerate() {
            let whole = rounded(values[quad] * inverse);
            *word |= (whole & 255) << (8 * byte);
            sum = sum.wrapping_add(whole);
        }
    }
    (quads, sum)
}

/// Gives `each` every group of `values`. The last is filled up with zeros.
#[inline(always)]
pub fn in_groups<const QUADS: usize>(values: &[f32], mut each: impl FnMut(usize, &Group<QUADS>)) {
    let (whole, _) = values.as_chunks().0.as_chunks();
    for (index, group) in whole.iter().enumerate() {
        each(index, group);
    }
    if let rest @ [_, ..] = &values[whole.len() * 4 * QUADS..] {
        let mut last = [[0.0; QUADS]; 4];
        last.as_flattened_mut()[..rest.len()].copy_from_slice(rest);
        each(whole.len(), &last);
    }
}

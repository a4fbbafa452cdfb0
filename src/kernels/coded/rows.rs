//! Rows as whole levels meet them: in 16 bits, with a scale for each run, which is more exact than
//! the half floats that such weights are made for. A run has its scale, the scaled sums of all of
//! it and of its halves, and then its values.

use bytemuck::{cast, cast_slice_mut};

use super::RUN;
use crate::layouts::rounding::{inverse, largest, rounded};

pub const HEAD_WORDS: usize = 4;
pub const RUN_WORDS: usize = HEAD_WORDS + RUN / 2;

pub fn row_words(width: usize) -> usize {
    width / RUN * RUN_WORDS
}

/// The caller vectorises it.
#[inline(always)]
pub fn encode(row: &[f32], words: &mut [i32]) {
    for (values, words) in row.as_chunks::<RUN>().0.iter().zip(words.as_chunks_mut::<RUN_WORDS>().0)
    {
        let scale = largest(values) / f32::from(i16::MAX - 1);
        let inverse = inverse(scale);
        let (head, narrow) = words.split_at_mut(HEAD_WORDS);
        let narrow = cast_slice_mut::<_, i16>(narrow);
        for (narrow, value) in narrow.iter_mut().zip(values) {
            *narrow = rounded(value * inverse) as i16;
        }
        let sum = |half: &[i16]| half.iter().map(|&value| i32::from(value)).sum::<i32>();
        let first = sum(&narrow[..RUN / 2]);
        let second = sum(&narrow[RUN / 2..]);
        let sums = [1, first + second, first, second].map(|sum| scale * sum as f32);
        head.copy_from_slice(&cast::<_, [i32; HEAD_WORDS]>(sums));
    }
}

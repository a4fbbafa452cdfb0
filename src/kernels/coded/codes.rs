//! How each code keeps a group's levels, and unpacks them.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::f16;

use crate::{
    isa::{Ints, Lanes},
    layouts::{Column, Format, Fp16},
};

const FP4: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
/// bitsandbytes' quantiles of the normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
/// An E4M3 float's bits, moved into an FP16, are this many times too small.
const FP8_GAIN: f32 = 256.0;

/// What a level stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// Itself, in so many bits.
    Bits4,
    Bits5,
    /// Its groups have 16 inputs, and all others 32.
    Bits6,
    Bits8,
    /// E2M1 floats, doubled and raised by 12.
    Fp4,
    /// These two have no `least`.
    Nf4,
    Fp8,
}

pub trait Levels {
    const GROUP: usize = 32;
    /// Of a group's levels.
    const VECTORS: usize;
    const IS_WHOLE: bool;
    const STEPS: usize = if Self::IS_WHOLE { Self::GROUP / 2 } else { Self::GROUP };

    fn put(levels: &[u8], column: Column, words: &mut [u32]);

    fn get(input: usize, column: Column, words: &[u32]) -> u8;

    fn value(level: u8) -> f32;

    /// Writes the values of a group's levels: pairs in 16 bits if they are whole, and else floats.
    fn unpack<S: Lanes>(simd: S, vectors: &[Ints<S>], steps: &mut [[Ints<S>; 2]]);
}

/// Evaluates the last argument with `$levels` as the [`Levels`] of a code.
macro_rules! with_code {
    ($code:expr, $levels:ident => $body:expr) => {
        $crate::coded::codes::with_code!(@ $code, $levels, $body, Bits4 Bits5 Bits6 Bits8 Fp4 Nf4 Fp8)
    };
    (@ $code:expr, $levels:ident, $body:expr, $($name:ident)*) => {
        match $code {
            $($crate::coded::codes::Code::$name => {
                type $levels = $crate::coded::codes::$name;
                $body
            })*
        }
    };
}
pub(crate) use with_code;

impl Code {
    pub const ALL: [Self; 7] =
        [Self::Bits4, Self::Bits5, Self::Bits6, Self::Bits8, Self::Fp4, Self::Nf4, Self::Fp8];

    /// Whether it meets rows of 16-bit whole numbers, and not floats.
    pub(crate) fn is_whole(self) -> bool {
        with_code!(self, C => C::IS_WHOLE)
    }

    pub fn group(self) -> usize {
        with_code!(self, C => C::GROUP)
    }

    /// What a level stands for.
    pub fn value(self, level: u8) -> f32 {
        with_code!(self, C => C::value(level))
    }
}

/// Each half of a word has every second input, so that a shift and a mask make a pair of 16-bit
/// numbers. Their `LOW` bits come first, and any `HIGH` ones in one more word.
pub struct Whole<const LOW: usize, const HIGH: usize, const IS_FP4: bool>;
pub type Bits4 = Whole<4, 0, false>;
pub type Bits5 = Whole<4, 1, false>;
pub type Bits6 = Whole<4, 2, false>;
pub type Bits8 = Whole<8, 0, false>;
pub type Fp4 = Whole<4, 0, true>;

impl<const LOW: usize, const HIGH: usize, const IS_FP4: bool> Whole<LOW, HIGH, IS_FP4> {
    const PAIRS_A_WORD: usize = 16 / LOW;
    const LOW_WORDS: usize = Self::GROUP * LOW / 32;

    /// The word and the shift of an input's low bits, and of its high ones.
    #[inline(always)]
    fn places(input: usize, column: Column) -> [(usize, usize); 2] {
        let pair = input / 2;
        let side = input % 2 * 16;
        [
            (column.in_two(pair / Self::PAIRS_A_WORD * 2), side + pair % Self::PAIRS_A_WORD * LOW),
            (column.in_two(2 * Self::LOW_WORDS), side + pair * HIGH),
        ]
    }

    #[inline(always)]
    fn pair<S: Lanes>(simd: S, low: Ints<S>, high: Ints<S>) -> Ints<S> {
        let mask = |bits: usize| 0x0001_0001 * ((1 << bits) - 1);
        let low = simd.keep_bits(low, mask(LOW));
        if IS_FP4 {
            simd.keep_bits(simd.look_up_bytes(FP4, low), mask(8))
        } else if HIGH > 0 {
            simd.or_i32s(low, simd.shift_left(simd.keep_bits(high, mask(HIGH)), LOW))
        } else {
            low
        }
    }
}

impl<const LOW: usize, const HIGH: usize, const IS_FP4: bool> Levels for Whole<LOW, HIGH, IS_FP4> {
    const GROUP: usize = if HIGH == 2 { 16 } else { 32 };
    const VECTORS: usize = 2 * Self::GROUP * (LOW + HIGH) / 32;
    const IS_WHOLE: bool = true;

    #[inline(always)]
    fn put(levels: &[u8], column: Column, words: &mut [u32]) {
        for (input, &level) in levels.iter().enumerate() {
            let [low, high] = Self::places(input, column);
            words[low.0] |= (u32::from(level) % (1 << LOW)) << low.1;
            if HIGH > 0 {
                words[high.0] |= u32::from(level) >> LOW << high.1;
            }
        }
    }

    fn get(input: usize, column: Column, words: &[u32]) -> u8 {
        let [low, high] = Self::places(input, column);
        let bits = |(word, shift): (usize, usize), count| (words[word] >> shift) % (1_u32 << count);
        (bits(low, LOW) | if HIGH > 0 { bits(high, HIGH) << LOW } else { 0 }) as u8
    }

    fn value(level: u8) -> f32 {
        f32::from(if IS_FP4 { FP4[usize::from(level & 15)] } else { level })
    }

    #[inline(always)]
    fn unpack<S: Lanes>(simd: S, vectors: &[Ints<S>], steps: &mut [[Ints<S>; 2]]) {
        // Every shift is by a constant, whether or not the compiler unrolls the loops.
        let mut high = [vectors[Self::VECTORS - 2], vectors[Self::VECTORS - 1]];
        let words = vectors.as_chunks::<2>().0;
        for (steps, &words) in steps[..Self::STEPS].chunks_exact_mut(Self::PAIRS_A_WORD).zip(words)
        {
            let mut low = words;
            for step in steps {
                for half in 0..2 {
                    step[half] = Self::pair(simd, low[half], high[half]);
                    low[half] = simd.shift_right(low[half], LOW);
                    high[half] = simd.shift_right(high[half], HIGH);
                }
            }
        }
    }
}

/// A word has eight inputs.
pub struct Nf4;

impl Levels for Nf4 {
    const VECTORS: usize = 8;
    const IS_WHOLE: bool = false;

    #[inline(always)]
    fn put(levels: &[u8], column: Column, words: &mut [u32]) {
        for (input, &level) in levels.iter().enumerate() {
            words[column.in_two(input / 8 * 2)] |= u32::from(level) << (input % 8 * 4);
        }
    }

    fn get(input: usize, column: Column, words: &[u32]) -> u8 {
        (words[column.in_two(input / 8 * 2)] >> (input % 8 * 4)) as u8 & 15
    }

    fn value(level: u8) -> f32 {
        NF4[usize::from(level & 15)]
    }

    #[inline(always)]
    fn unpack<S: Lanes>(simd: S, vectors: &[Ints<S>], steps: &mut [[Ints<S>; 2]]) {
        for (steps, &words) in steps.as_chunks_mut::<8>().0.iter_mut().zip(vectors.as_chunks().0) {
            let mut levels: [_; 2] = words;
            for step in steps {
                for (weights, levels) in step.iter_mut().zip(&mut levels) {
                    *weights = cast(simd.look_up(NF4, *levels));
                    *levels = simd.shift_right(*levels, 4);
                }
            }
        }
    }
}

/// A vector has 16 bits for each output, as in [`Fp16`], and those have two inputs.
pub struct Fp8;

impl Levels for Fp8 {
    const VECTORS: usize = 16;
    const IS_WHOLE: bool = false;

    #[inline(always)]
    fn put(levels: &[u8], column: Column, words: &mut [u32]) {
        for (pair, levels) in levels.as_chunks::<2>().0.iter().enumerate() {
            cast_slice_mut(words)[column.in_halves(pair)] = u16::from_be_bytes(*levels);
        }
    }

    fn get(input: usize, column: Column, words: &[u32]) -> u8 {
        cast_slice::<_, u16>(words)[column.in_halves(input / 2)].to_be_bytes()[input % 2]
    }

    fn value(level: u8) -> f32 {
        let bits = u16::from(level) << 8;
        FP8_GAIN * f16::from_bits(bits & 0x8000 | bits >> 1 & 0x3f80).to_f32()
    }

    #[inline(always)]
    fn unpack<S: Lanes>(simd: S, vectors: &[Ints<S>], steps: &mut [[Ints<S>; 2]]) {
        for (steps, &pair) in steps.as_chunks_mut::<2>().0.iter_mut().zip(vectors) {
            for (step, bits) in steps.iter_mut().zip([pair, simd.shift_left(pair, 8)]) {
                let magnitudes = simd.keep_bits(simd.shift_right(bits, 1), 0x3f80_3f80);
                let small = simd.or_i32s(simd.keep_bits(bits, 0x8000_8000), magnitudes);
                for (weights, small) in step.iter_mut().zip(Fp16::widen(simd, &[small])) {
                    *weights = cast(simd.mul_f32s(small, simd.splat_f32s(FP8_GAIN)));
                }
            }
        }
    }
}

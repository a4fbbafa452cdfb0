//! NEON, with and without dotprod and i8mm. Rust has no stable intrinsics for those two.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::{cast, cast_slice, pod_read_unaligned};
use half::f16;
use pulp::aarch64::Neon;

use super::{
    lanes::{Floats, Ints, Lanes},
    units::{Kernel, Units, sum_quads_singly},
};

/// Only [`Set::available`] makes one, which is what makes the instructions in this file safe.
#[derive(Clone, Copy)]
pub enum Set {
    I8mm(Dotprod<true>),
    Dotprod(Dotprod<false>),
    Neon(Baseline),
}

#[derive(Clone, Copy)]
pub struct Dotprod<const HAS_I8MM: bool>(Neon);
#[derive(Clone, Copy)]
pub struct Baseline(Neon);

impl Set {
    pub fn available() -> Vec<Self> {
        let neon = Neon::try_new();
        let with_dotprod = neon.filter(|_| is_aarch64_feature_detected!("dotprod"));
        let with_i8mm = with_dotprod.filter(|_| is_aarch64_feature_detected!("i8mm"));
        let all = [
            with_i8mm.map(Dotprod).map(Self::I8mm),
            with_dotprod.map(Dotprod).map(Self::Dotprod),
            neon.map(Baseline).map(Self::Neon),
        ];
        all.into_iter().flatten().collect()
    }

    pub(super) fn run(self, kernel: impl Kernel) {
        match self {
            Self::I8mm(units) => kernel.run(units),
            Self::Dotprod(units) => kernel.run(units),
            Self::Neon(units) => kernel.run(units),
        }
    }
}

impl Lanes for Neon {
    #[inline(always)]
    fn load_f16(self, values: &[f16]) -> Floats<Self> {
        let halves: uint16x4_t = pod_read_unaligned(cast_slice(&values[..4]));
        let floats: float32x4_t;
        // SAFETY: it is part of NEON, and touches only these registers.
        unsafe {
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves,
                 options(pure, nomem, nostack));
        }
        cast(floats)
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        // SAFETY: it is only a hint, and cannot fault.
        unsafe {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }
}

#[inline(always)]
fn add_pairs(sums: Ints<Neon>, a: Ints<Neon>, b: Ints<Neon>) -> Ints<Neon> {
    // SAFETY: every Arm CPU that Linux runs on in 64 bits has NEON.
    cast(unsafe {
        let low = vmull_s16(vget_low_s16(cast(a)), vget_low_s16(cast(b)));
        vaddq_s32(cast(sums), vpaddq_s32(low, vmull_high_s16(cast(a), cast(b))))
    })
}

/// An instruction that adds products of bytes to four sums.
macro_rules! accumulate {
    ($extension:literal, $instruction:literal, $sums:expr, $a:expr, $b:expr) => {{
        let mut sums: int32x4_t = cast($sums);
        // SAFETY: the units exist only where the CPU has it, and it touches only these registers.
        unsafe {
            asm!(
                concat!(".arch_extension ", $extension),
                concat!($instruction, " {0:v}.4s, {1:v}.16b, {2:v}.16b"),
                inout(vreg) sums,
                in(vreg) cast::<_, int8x16_t>($a),
                in(vreg) cast::<_, int8x16_t>($b),
                options(pure, nomem, nostack),
            );
        }
        cast(sums)
    }};
}

impl Units for Baseline {
    type Simd = Neon;
    const NAME: &'static str = "NEON";
    const BYTE_OFFSET: u8 = 0;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn add_pairs(self, sums: Ints<Neon>, a: Ints<Neon>, b: Ints<Neon>) -> Ints<Neon> {
        add_pairs(sums, a, b)
    }
}

impl<const HAS_I8MM: bool> Units for Dotprod<HAS_I8MM> {
    type Simd = Neon;
    const NAME: &'static str = if HAS_I8MM { "NEON i8mm" } else { "NEON dotprod" };
    const BYTE_OFFSET: u8 = 0;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn add_pairs(self, sums: Ints<Neon>, a: Ints<Neon>, b: Ints<Neon>) -> Ints<Neon> {
        add_pairs(sums, a, b)
    }

    #[inline(always)]
    fn add_quads(self, sums: Ints<Neon>, weights: Ints<Neon>, values: Ints<Neon>) -> Ints<Neon> {
        accumulate!("dotprod", "sdot", sums, weights, values)
    }

    /// `smmla` multiplies two rows by two outputs, over eight inputs. The sums are whole numbers,
    /// so they are the same as `sdot`'s.
    #[inline(always)]
    fn sum_quads<const ROWS: usize, const IS_SMALL: bool>(
        self,
        rows: [&[i32]; ROWS],
        mut weights: impl FnMut(usize) -> [Ints<Neon>; 2],
    ) -> [[Ints<Neon>; 2]; ROWS] {
        if !HAS_I8MM || ROWS == 1 {
            return sum_quads_singly::<Self, ROWS, IS_SMALL>(self, rows, weights);
        }
        // By pair of rows, and pair of outputs.
        let mut squares = [[[0; 4]; 4]; ROWS];
        for quad in (0..rows[0].len() / 2).map(|octet| 2 * octet) {
            let first: [i32; 8] = cast(weights(quad));
            let second: [i32; 8] = cast(weights(quad + 1));
            for pair in 0..ROWS.div_ceil(2) {
                let upper = rows[2 * pair];
                let lower = rows[(2 * pair + 1).min(ROWS - 1)];
                let values = [upper[quad], upper[quad + 1], lower[quad], lower[quad + 1]];
                for (at, square) in [0, 2, 4, 6].into_iter().zip(&mut squares[pair]) {
                    let outputs = [first[at], second[at], first[at + 1], second[at + 1]];
                    *square = accumulate!("i8mm", "smmla", *square, values, outputs);
                }
            }
        }
        std::array::from_fn(|row| {
            let at = 2 * (row % 2);
            cast(squares[row / 2].map(|square: [i32; 4]| [square[at], square[at + 1]]))
        })
    }
}

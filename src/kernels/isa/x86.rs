//! AVX2 and AVX-512, with and without VNNI and BF16.

use std::arch::{asm, x86_64::*};

use bytemuck::{cast, cast_slice, pod_read_unaligned};
use half::{bf16, f16};
use pulp::{
    Simd,
    x86::{V3, V4},
};

use super::{
    lanes::{Floats, Ints, Lanes},
    units::{Kernel, Units, common_length, sum_quads_singly},
};

/// Only [`Set::available`] makes one, which is what makes the intrinsics in this file safe.
#[derive(Clone, Copy)]
pub enum Set {
    Avx512Bf16(Avx512Vnni<true>),
    Avx512Vnni(Avx512Vnni<false>),
    Avx512(Avx512),
    AvxVnni(AvxVnni),
    Avx2(Avx2),
}

#[derive(Clone, Copy)]
pub struct Avx512Vnni<const HAS_BF16: bool>(V4);
#[derive(Clone, Copy)]
pub struct Avx512(V4);
#[derive(Clone, Copy)]
pub struct AvxVnni(V3);
#[derive(Clone, Copy)]
pub struct Avx2(V3);

impl Set {
    pub fn available() -> Vec<Self> {
        let narrow = V3::try_new().filter(|_| is_x86_feature_detected!("f16c"));
        let wide = narrow.and(V4::try_new());
        let with_vnni = wide.filter(|_| is_x86_feature_detected!("avx512vnni"));
        let with_bf16 = with_vnni.filter(|_| is_x86_feature_detected!("avx512bf16"));
        let all = [
            with_bf16.map(Avx512Vnni).map(Self::Avx512Bf16),
            with_vnni.map(Avx512Vnni).map(Self::Avx512Vnni),
            wide.map(Avx512).map(Self::Avx512),
            narrow.filter(|_| is_x86_feature_detected!("avxvnni")).map(AvxVnni).map(Self::AvxVnni),
            narrow.map(Avx2).map(Self::Avx2),
        ];
        all.into_iter().flatten().collect()
    }

    pub(super) fn run<K: Kernel>(self, kernel: K) {
        macro_rules! with {
            ($units:expr, $($features:literal),*) => {{
                #[target_feature(enable = "avx2,bmi1,bmi2,f16c,fma,lzcnt,popcnt")]
                $(#[target_feature(enable = $features)])*
                fn enter(units: impl Units, kernel: impl Kernel) {
                    kernel.run(units);
                }
                let units = $units;
                // SAFETY: `available` has found these features.
                unsafe { enter(units, kernel) }
            }};
        }
        match self {
            Self::Avx512Bf16(units) if const { K::USES_UNITS } => {
                with!(units, "avx512bw,avx512cd,avx512dq,avx512vl", "avx512vnni,avx512bf16")
            }
            Self::Avx512Vnni(units) if const { K::USES_UNITS } => {
                with!(units, "avx512bw,avx512cd,avx512dq,avx512vl", "avx512vnni")
            }
            Self::AvxVnni(units) if const { K::USES_UNITS } => with!(units, "avxvnni"),
            Self::Avx512Bf16(Avx512Vnni(simd))
            | Self::Avx512Vnni(Avx512Vnni(simd))
            | Self::Avx512(Avx512(simd)) => {
                with!(Avx512(simd), "avx512bw,avx512cd,avx512dq,avx512vl")
            }
            Self::AvxVnni(AvxVnni(simd)) | Self::Avx2(Avx2(simd)) => with!(Avx2(simd),),
        }
    }
}

/// Calls intrinsics, and gives the result pulp's type.
macro_rules! call {
    ($intrinsics:expr) => {
        // SAFETY: `self` exists only where the CPU has these instructions.
        cast(unsafe { $intrinsics })
    };
}

/// Half a vector's worth of `values`.
#[inline(always)]
fn half_of<T: bytemuck::Pod, Half: bytemuck::Pod>(values: &[T]) -> Half {
    pod_read_unaligned(&cast_slice(values)[..size_of::<Half>()])
}

macro_rules! lanes {
    ($simd:ty, $registers:literal, $left:ident, $right:ident, $and:ident, $splat:ident,
     $from_u16:ident, $from_f16:ident, $from_i8:ident, $to_floats:ident,
     $look_up:ident, $shuffle:ident, $copies:literal) => {
        impl Lanes for $simd {
            const REGISTERS: usize = $registers;

            #[inline(always)]
            fn split_bf16(self, packed: Ints<Self>) -> [Floats<Self>; 2] {
                call!([$left::<16>(cast(packed)), $and(cast(packed), $splat(-1 << 16))])
            }

            #[inline(always)]
            fn split_nibbles(self, packed: Ints<Self>) -> [Ints<Self>; 2] {
                call!({
                    let mask = $splat(0x0f0f_0f0f);
                    [$and(cast(packed), mask), $and($right::<4>(cast(packed)), mask)]
                })
            }

            #[inline(always)]
            fn load_bf16(self, values: &[bf16]) -> Floats<Self> {
                call!($left::<16>($from_u16(half_of(values))))
            }

            #[inline(always)]
            fn load_f16(self, values: &[f16]) -> Floats<Self> {
                call!($from_f16(half_of(values)))
            }

            #[inline(always)]
            fn load_i8(self, values: &[i8]) -> Ints<Self> {
                call!($from_i8(half_of(values)))
            }

            #[inline(always)]
            fn to_floats(self, whole: Ints<Self>) -> Floats<Self> {
                call!($to_floats(cast(whole)))
            }

            #[inline(always)]
            fn look_up(self, table: [f32; 16], lanes: Ints<Self>) -> Floats<Self> {
                call!($look_up(cast(lanes), cast(table)))
            }

            #[inline(always)]
            fn look_up_bytes(self, table: [u8; 16], bytes: Ints<Self>) -> Ints<Self> {
                call!($shuffle(cast([table; $copies]), cast(bytes)))
            }

            #[inline(always)]
            fn prefetch<T>(self, address: *const T) {
                // SAFETY: it is only a hint, and cannot fault.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
            }

            #[inline(always)]
            fn prefetch_near<T>(self, address: *const T) {
                // SAFETY: it is only a hint, and cannot fault.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
            }
        }
    };
}

#[rustfmt::skip]
lanes!(V3, 16, _mm256_slli_epi32, _mm256_srli_epi32, _mm256_and_si256, _mm256_set1_epi32,
       _mm256_cvtepu16_epi32, _mm256_cvtph_ps, _mm256_cvtepi8_epi16, _mm256_cvtepi32_ps,
       look_up_256, _mm256_shuffle_epi8, 2);
#[rustfmt::skip]
lanes!(V4, 32, _mm512_slli_epi32, _mm512_srli_epi32, _mm512_and_si512, _mm512_set1_epi32,
       _mm512_cvtepu16_epi32, _mm512_cvtph_ps, _mm512_cvtepi8_epi16, _mm512_cvtepi32_ps,
       _mm512_permutexvar_ps, _mm512_shuffle_epi8, 4);

#[target_feature(enable = "avx2")]
#[inline]
fn look_up_256(lanes: __m256i, [low, high]: [__m256; 2]) -> __m256 {
    let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(lanes));
    _mm256_blendv_ps(
        _mm256_permutevar8x32_ps(low, lanes),
        _mm256_permutevar8x32_ps(high, lanes),
        is_high,
    )
}

/// Keeps a sum in its register. The compiler would reorder the additions, and run out of registers.
macro_rules! pin {
    ($name:ident, $feature:literal, $vector:ty, $class:ident) => {
        #[target_feature(enable = $feature)]
        #[inline]
        fn $name(mut sums: $vector) -> $vector {
            // SAFETY: it has no instruction.
            unsafe { asm!("/* {} */", inout($class) sums, options(nomem, nostack, preserves_flags)) };
            sums
        }
    };
}

pin!(pin_256, "avx", __m256i, ymm_reg);
pin!(pin_512, "avx512f", __m512i, zmm_reg);

/// Without VNNI, bytes multiply into 16-bit pairs, which another product with ones adds up.
macro_rules! by_pairs {
    ($units:ty, $simd:ty, $name:literal, $pairs:ident, $bytes:ident, $add:ident, $pin:ident, $add_16:ident) => {
        impl Units for $units {
            type Simd = $simd;
            const NAME: &'static str = $name;
            const SATURATES: bool = true;

            #[inline(always)]
            fn simd(self) -> $simd {
                self.0
            }

            #[inline(always)]
            fn add_pairs(self, sums: Ints<$simd>, a: Ints<$simd>, b: Ints<$simd>) -> Ints<$simd> {
                call!($add(cast(sums), $pairs(cast(a), cast(b))))
            }

            #[inline(always)]
            fn add_small_quads(
                self,
                sums: Ints<$simd>,
                a: Ints<$simd>,
                b: Ints<$simd>,
            ) -> Ints<$simd> {
                call!($pin($add_16(cast(sums), $bytes(cast(a), cast(b)))))
            }

            #[inline(always)]
            fn end_small_quads(self, sums: Ints<$simd>) -> Ints<$simd> {
                call!($pairs(cast(sums), cast(self.0.splat_i16s(1))))
            }

            /// Widening takes a multiplier too, so two quads share it.
            #[inline(always)]
            fn sum_quads<const ROWS: usize, const IS_SMALL: bool>(
                self,
                rows: [&[i32]; ROWS],
                mut weights: impl FnMut(usize) -> [Ints<$simd>; 2],
            ) -> [[Ints<$simd>; 2]; ROWS] {
                if IS_SMALL {
                    return sum_quads_singly::<Self, ROWS, true>(self, rows, weights);
                }
                let mut sums = self.0.zeros::<ROWS, Ints<$simd>>();
                for quad in (0..common_length(rows) / 2).map(|octet| 2 * octet) {
                    let first = weights(quad);
                    let second = weights(quad + 1);
                    for (row, sums) in rows.iter().zip(&mut sums) {
                        // SAFETY: the rows have this length.
                        let values = unsafe { row.get_unchecked(quad..quad + 2) };
                        for half in 0..2 {
                            let mut both = call!($bytes(
                                cast(first[half]),
                                cast(self.0.splat_i32s(values[0]))
                            ));
                            both = self.add_small_quads(
                                both,
                                second[half],
                                self.0.splat_i32s(values[1]),
                            );
                            sums[half] = call!($pin($add(
                                cast(sums[half]),
                                cast(self.end_small_quads(both))
                            )));
                        }
                    }
                }
                sums
            }
        }
    };
}

#[rustfmt::skip]
by_pairs!(Avx2, V3, "AVX2",
          _mm256_madd_epi16, _mm256_maddubs_epi16, _mm256_add_epi32, pin_256, _mm256_add_epi16);
#[rustfmt::skip]
by_pairs!(Avx512, V4, "AVX-512",
          _mm512_madd_epi16, _mm512_maddubs_epi16, _mm512_add_epi32, pin_512, _mm512_add_epi16);

impl Units for AvxVnni {
    type Simd = V3;
    const NAME: &'static str = "AVX-VNNI";

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    #[inline(always)]
    fn add_pairs(self, sums: Ints<V3>, a: Ints<V3>, b: Ints<V3>) -> Ints<V3> {
        call!(_mm256_dpwssd_avx_epi32(cast(sums), cast(a), cast(b)))
    }

    #[inline(always)]
    fn add_quads(self, sums: Ints<V3>, weights: Ints<V3>, values: Ints<V3>) -> Ints<V3> {
        call!(_mm256_dpbusd_avx_epi32(cast(sums), cast(weights), cast(values)))
    }
}

impl<const HAS_BF16: bool> Units for Avx512Vnni<HAS_BF16> {
    type Simd = V4;
    const NAME: &'static str = if HAS_BF16 { "AVX-512 BF16" } else { "AVX-512 VNNI" };
    const HAS_BF16: bool = HAS_BF16;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn add_bf16_pairs(self, sums: Floats<V4>, a: Ints<V4>, b: Ints<V4>) -> Floats<V4> {
        assert!(HAS_BF16);
        call!(_mm512_dpbf16_ps(cast(sums), as_bf16s(a), as_bf16s(b)))
    }

    #[inline(always)]
    fn add_pairs(self, sums: Ints<V4>, a: Ints<V4>, b: Ints<V4>) -> Ints<V4> {
        call!(_mm512_dpwssd_epi32(cast(sums), cast(a), cast(b)))
    }

    #[inline(always)]
    fn add_quads(self, sums: Ints<V4>, weights: Ints<V4>, values: Ints<V4>) -> Ints<V4> {
        call!(_mm512_dpbusd_epi32(cast(sums), cast(weights), cast(values)))
    }
}

#[inline(always)]
fn as_bf16s(vector: Ints<V4>) -> __m512bh {
    // SAFETY: both are 64 bytes, and any bits are valid.
    unsafe { std::mem::transmute(vector) }
}

//! The instruction sets, and the few operations that pulp does not have for all of them.

use std::slice::{from_mut, from_ref};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::Simd;

/// Work that is compiled for each instruction set. `run` and all that it calls must be inlined.
pub trait Kernel {
    fn run<S: Lanes>(self, simd: S);
}

/// Each conversion turns one vector of packed weights into two, for twice as many outputs as a
/// vector has lanes. The default bodies define them, and compile well enough for NEON.
pub trait Lanes: Simd {
    /// A lane has an output of the first vector in its low half, and one of the second above it.
    #[inline(always)]
    fn widen_bf16(self, packed: &Self::u32s) -> [Self::f32s; 2] {
        let mut wide = [Self::f32s::zeroed(); 2];
        let (low, high) = cast_slice_mut::<_, u32>(&mut wide).split_at_mut(Self::F32_LANES);
        for (lane, &word) in cast_slice::<_, u32>(from_ref(packed)).iter().enumerate() {
            low[lane] = word << 16;
            high[lane] = word & 0xffff_0000;
        }
        wide
    }

    /// The outputs are in order.
    #[inline(always)]
    fn widen_f16(self, packed: &Self::u32s) -> [Self::f32s; 2] {
        let mut wide = [Self::f32s::zeroed(); 2];
        let lanes = cast_slice_mut::<_, f32>(&mut wide);
        for (wide, &bits) in lanes.iter_mut().zip(cast_slice(from_ref(packed))) {
            *wide = half::f16::from_bits(bits).to_f32_const();
        }
        wide
    }

    /// The outputs are in order, each with the weights of two inputs. They become 16 bits each.
    #[inline(always)]
    fn widen_pairs(self, packed: &Self::u32s) -> [Self::i32s; 2] {
        let mut wide = [Self::i32s::zeroed(); 2];
        let lanes = cast_slice_mut::<_, i16>(&mut wide);
        for (wide, &weight) in lanes.iter_mut().zip(cast_slice::<_, i8>(from_ref(packed))) {
            *wide = weight.into();
        }
        wide
    }

    /// Adds to each lane of `sums` the two products of its 16-bit halves in `a` and `b`.
    #[inline(always)]
    fn add_pair_products(self, mut sums: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        let a = cast_slice::<_, [i16; 2]>(from_ref(&a));
        let b = cast_slice::<_, [i16; 2]>(from_ref(&b));
        for (lane, sum) in cast_slice_mut::<_, i32>(from_mut(&mut sums)).iter_mut().enumerate() {
            *sum += i32::from(a[lane][0]) * i32::from(b[lane][0])
                + i32::from(a[lane][1]) * i32::from(b[lane][1]);
        }
        sums
    }

    #[inline(always)]
    fn to_floats(self, whole: Self::i32s) -> Self::f32s {
        let mut floats = Self::f32s::zeroed();
        let lanes = cast_slice_mut::<_, f32>(from_mut(&mut floats));
        for (float, &whole) in lanes.iter_mut().zip(cast_slice::<_, i32>(from_ref(&whole))) {
            *float = whole as f32;
        }
        floats
    }

    /// Any address will do, since nothing is read.
    #[inline(always)]
    fn prefetch<T>(self, _: *const T) {}
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use pulp::x86::{V3, V4};

    use super::{Kernel, Lanes};

    /// Implements [`Lanes`] with the intrinsics of one width.
    macro_rules! lanes {
        ($set:ty, $half:ty, $shift:ident, $and:ident, $splat:ident, $from_f16:ident, $from_i8:ident, $products:ident, $add:ident, $to_floats:ident) => {
            impl Lanes for $set {
                #[inline(always)]
                fn widen_bf16(self, packed: &Self::u32s) -> [Self::f32s; 2] {
                    // SAFETY: `self` exists only where the CPU has these instructions.
                    cast(unsafe {
                        [$shift::<16>(cast(*packed)), $and(cast(*packed), $splat(-1 << 16))]
                    })
                }

                #[inline(always)]
                fn widen_f16(self, packed: &Self::u32s) -> [Self::f32s; 2] {
                    let [low, high]: [$half; 2] = cast(*packed);
                    // SAFETY: as above, and `Isa::available` has looked for F16C.
                    cast(unsafe { [$from_f16(low), $from_f16(high)] })
                }

                #[inline(always)]
                fn widen_pairs(self, packed: &Self::u32s) -> [Self::i32s; 2] {
                    let [low, high]: [$half; 2] = cast(*packed);
                    // SAFETY: as above.
                    cast(unsafe { [$from_i8(low), $from_i8(high)] })
                }

                #[inline(always)]
                fn add_pair_products(
                    self,
                    sums: Self::i32s,
                    a: Self::i32s,
                    b: Self::i32s,
                ) -> Self::i32s {
                    // SAFETY: as above.
                    cast(unsafe { $add(cast(sums), $products(cast(a), cast(b))) })
                }

                #[inline(always)]
                fn to_floats(self, whole: Self::i32s) -> Self::f32s {
                    // SAFETY: as above.
                    cast(unsafe { $to_floats(cast(whole)) })
                }

                #[inline(always)]
                fn prefetch<T>(self, address: *const T) {
                    // SAFETY: it is only a hint, and cannot fault.
                    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
                }
            }
        };
    }

    lanes!(
        V3,
        __m128i,
        _mm256_slli_epi32,
        _mm256_and_si256,
        _mm256_set1_epi32,
        _mm256_cvtph_ps,
        _mm256_cvtepi8_epi16,
        _mm256_madd_epi16,
        _mm256_add_epi32,
        _mm256_cvtepi32_ps
    );
    lanes!(
        V4,
        __m256i,
        _mm512_slli_epi32,
        _mm512_and_si512,
        _mm512_set1_epi32,
        _mm512_cvtph_ps,
        _mm512_cvtepi8_epi16,
        _mm512_madd_epi16,
        _mm512_add_epi32,
        _mm512_cvtepi32_ps
    );

    #[target_feature(enable = "avx2,bmi1,bmi2,f16c,fma,lzcnt,popcnt")]
    pub fn with_avx2(simd: V3, kernel: impl Kernel) {
        kernel.run(simd);
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    pub fn with_avx512(simd: V4, kernel: impl Kernel) {
        kernel.run(simd);
    }
}

#[cfg(target_arch = "aarch64")]
impl Lanes for pulp::aarch64::Neon {}
#[cfg(feature = "emulation")]
impl Lanes for pulp::Scalar128b {}
#[cfg(feature = "emulation")]
impl Lanes for pulp::Scalar512b {}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    /// Plain code with the widths of NEON and of AVX-512.
    #[cfg(feature = "emulation")]
    Narrow,
    #[cfg(feature = "emulation")]
    Wide,
}

impl Isa {
    /// The fastest first.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("f16c") {
            all.extend(pulp::x86::V4::try_new().map(Self::Avx512));
            all.extend(pulp::x86::V3::try_new().map(Self::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        all.extend(pulp::aarch64::Neon::try_new().map(Self::Neon));
        all
    }

    pub fn name(self) -> String {
        let whole = format!("{self:?}").to_uppercase();
        whole.split('(').next().unwrap_or_default().to_owned()
    }

    pub(super) fn run(self, kernel: impl Kernel) {
        match self {
            // SAFETY: its token shows that the CPU has these instructions.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => unsafe { x86::with_avx512(simd, kernel) },
            // SAFETY: its token shows the CPU's instructions, and `available` has looked for F16C.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => unsafe { x86::with_avx2(simd, kernel) },
            #[cfg(target_arch = "aarch64")]
            Self::Neon(simd) => kernel.run(simd),
            #[cfg(feature = "emulation")]
            Self::Narrow => kernel.run(pulp::Scalar128b),
            #[cfg(feature = "emulation")]
            Self::Wide => kernel.run(pulp::Scalar512b),
        }
    }

    /// How many outputs a panel of weights has: two vectors' worth.
    pub(super) fn panel_width(self) -> usize {
        struct Measure<'a>(&'a mut usize);
        impl Kernel for Measure<'_> {
            fn run<S: Lanes>(self, _: S) {
                *self.0 = 2 * S::F32_LANES;
            }
        }
        let mut width = 0;
        self.run(Measure(&mut width));
        width
    }
}

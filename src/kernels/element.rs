//! The types of float that a KV cache or an adapter is kept in.

use bytemuck::{Pod, cast_slice, pod_read_unaligned};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::isa::{Floats, Lanes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Fp32,
    Bf16,
    Fp16,
}

/// Evaluates the last argument with `$element` as the Rust type of a [`Float`].
macro_rules! with_element {
    ($float:expr, $element:ident => $body:expr) => {
        match $float {
            $crate::element::Float::Fp32 => {
                type $element = f32;
                $body
            }
            $crate::element::Float::Bf16 => {
                type $element = half::bf16;
                $body
            }
            $crate::element::Float::Fp16 => {
                type $element = half::f16;
                $body
            }
        }
    };
}
pub(crate) use with_element;

pub trait Element: Pod + Send + Sync {
    /// The first vector of `values`.
    fn load<S: Lanes>(simd: S, values: &[Self]) -> Floats<S>;

    fn widen(self) -> f32;

    fn narrow(values: &[f32], narrowed: &mut [Self]);

    /// # Safety
    /// A vector's worth of values must lie at `start`.
    #[inline(always)]
    unsafe fn load_at<S: Lanes>(simd: S, start: *const Self) -> Floats<S> {
        // SAFETY: the caller's promise.
        Self::load(simd, unsafe { std::slice::from_raw_parts(start, S::F32_LANES) })
    }
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Lanes>(_: S, values: &[Self]) -> Floats<S> {
        pod_read_unaligned(cast_slice(&values[..S::F32_LANES]))
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    fn narrow(values: &[f32], narrowed: &mut [Self]) {
        narrowed.copy_from_slice(values);
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Lanes>(simd: S, values: &[Self]) -> Floats<S> {
        simd.load_bf16(values)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    /// To the nearest, and ties to even. Unlike the library's, it can be vectorised.
    #[inline(always)]
    fn narrow(values: &[f32], narrowed: &mut [Self]) {
        for (narrow, value) in narrowed.iter_mut().zip(values) {
            let bits = if value.is_nan() { f32::NAN.to_bits() } else { value.to_bits() };
            *narrow = Self::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16);
        }
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Lanes>(simd: S, values: &[Self]) -> Floats<S> {
        simd.load_f16(values)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32_const()
    }

    fn narrow(values: &[f32], narrowed: &mut [Self]) {
        narrowed.convert_from_f32_slice(values);
    }
}

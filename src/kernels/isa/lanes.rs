//! What pulp lacks, for vectors of one width. The default bodies define each operation, and compile
//! well enough for NEON.

use std::slice::{from_mut, from_ref};

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use pulp::Simd;

pub type Floats<S> = <S as Simd>::f32s;
pub type Ints<S> = <S as Simd>::i32s;

/// Converts one vector's worth of values.
#[inline(always)]
fn convert<T: Copy, Lane: Pod, Vector: Pod>(values: &[T], each: impl Fn(T) -> Lane) -> Vector {
    let mut vector = Vector::zeroed();
    let lanes = cast_slice_mut::<_, Lane>(from_mut(&mut vector));
    for (index, lane) in lanes.iter_mut().enumerate() {
        *lane = each(values[index]);
    }
    vector
}

pub trait Lanes: Simd {
    /// How many vector registers there are.
    const REGISTERS: usize = 32;

    /// The low half of each lane, and then the high half.
    #[inline(always)]
    fn split_bf16(self, packed: Ints<Self>) -> [Floats<Self>; 2] {
        let words = cast_slice::<_, u32>(from_ref(&packed));
        [convert(words, |word| word << 16), convert(words, |word| word & 0xffff_0000)]
    }

    /// The low half of each byte, and then the high half.
    #[inline(always)]
    fn split_nibbles(self, packed: Ints<Self>) -> [Ints<Self>; 2] {
        let bytes = cast_slice::<_, u8>(from_ref(&packed));
        [convert(bytes, |byte| byte & 15), convert(bytes, |byte| byte >> 4)]
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16]) -> Floats<Self> {
        convert(values, |value| u32::from(value.to_bits()) << 16)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16]) -> Floats<Self> {
        convert(values, f16::to_f32_const)
    }

    /// Each becomes 16 bits.
    #[inline(always)]
    fn load_i8(self, values: &[i8]) -> Ints<Self> {
        convert(values, i16::from)
    }

    #[inline(always)]
    fn to_floats(self, whole: Ints<Self>) -> Floats<Self> {
        convert(cast_slice::<_, i32>(from_ref(&whole)), |whole| whole as f32)
    }

    /// The float that has these bits, in every lane.
    #[inline(always)]
    fn splat_bits(self, bits: i32) -> Floats<Self> {
        self.splat_f32s(cast(bits))
    }

    #[inline(always)]
    fn zeros<const ROWS: usize, T: Zeroable + Copy>(self) -> [[T; 2]; ROWS] {
        [[T::zeroed(); 2]; ROWS]
    }

    /// Any address will do, since nothing is read.
    #[inline(always)]
    fn prefetch<T>(self, _: *const T) {}

    /// Into the first cache, where [`Self::prefetch`] stops at the second.
    #[inline(always)]
    fn prefetch_near<T>(self, _: *const T) {}
}

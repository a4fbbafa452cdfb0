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

    /// Each lane's bits that the mask has.
    #[inline(always)]
    fn keep_bits(self, lanes: Ints<Self>, mask: u32) -> Ints<Self> {
        self.and_i32s(lanes, self.splat_i32s(mask as i32))
    }

    #[inline(always)]
    fn shift_left(self, lanes: Ints<Self>, bits: usize) -> Ints<Self> {
        cast(self.wrapping_dyn_shl_u32s(cast(lanes), self.splat_u32s(bits as u32)))
    }

    /// Zeros come in.
    #[inline(always)]
    fn shift_right(self, lanes: Ints<Self>, bits: usize) -> Ints<Self> {
        cast(self.wrapping_dyn_shr_u32s(cast(lanes), self.splat_u32s(bits as u32)))
    }

    /// One of each lane's four, from the lowest.
    #[inline(always)]
    fn signed_byte(self, lanes: Ints<Self>, index: usize) -> Floats<Self> {
        let highest = self.keep_bits(self.shift_left(lanes, 24 - 8 * index), 0xff00_0000);
        self.mul_f32s(self.to_floats(highest), self.splat_f32s(1.0 / (1 << 24) as f32))
    }

    /// By the low four bits of each lane.
    #[inline(always)]
    fn look_up(self, table: [f32; 16], lanes: Ints<Self>) -> Floats<Self> {
        convert(cast_slice::<_, u32>(from_ref(&lanes)), |lane| table[lane as usize & 15])
    }

    /// By each byte, which is below 16.
    #[inline(always)]
    fn look_up_bytes(self, table: [u8; 16], bytes: Ints<Self>) -> Ints<Self> {
        convert(cast_slice::<_, u8>(from_ref(&bytes)), |byte| table[usize::from(byte & 15)])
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

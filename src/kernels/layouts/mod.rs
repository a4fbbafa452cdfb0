//! A file for each way of keeping weights: how they are packed, what rows they meet, and their tile.

mod bf16_pairs;
mod floats;
mod int4;
mod int8;
mod layout;
pub(crate) mod rounding;
mod w8a8;

pub(crate) use layout::{Column, Layout};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Fp32,
    /// Widened to meet rows in FP32.
    Bf16,
    Fp16,
    /// Meets rows that are rounded to BF16. Only for a set that has BF16.
    Bf16Pairs,
    /// Meets rows of 16 bits.
    Int8,
    /// Meets rows of 8 bits.
    W8a8,
    /// Meets rows of 8 bits.
    Int4,
}

/// Evaluates the last argument with `$layout` as the [`Layout`] of a [`Storage`].
macro_rules! with_layout {
    ($storage:expr, $layout:ident => $body:expr) => {
        $crate::layouts::with_layout!(@ $storage, $layout, $body, Fp32 Bf16 Fp16 Bf16Pairs Int8 W8a8 Int4)
    };
    (@ $storage:expr, $layout:ident, $body:expr, $($name:ident)*) => {
        match $storage {
            $($crate::layouts::Storage::$name => {
                type $layout = $crate::layouts::$name;
                $body
            })*
        }
    };
}
pub(crate) use with_layout;

pub(crate) use self::{
    bf16_pairs::Bf16Pairs,
    floats::{Bf16, Format, Fp16, Fp32},
    int4::Int4,
    int8::Int8,
    w8a8::W8a8,
};

impl Storage {
    pub const ALL: [Self; 7] =
        [Self::Fp32, Self::Bf16, Self::Fp16, Self::Bf16Pairs, Self::Int8, Self::W8a8, Self::Int4];
}

//! The types of a tensor's elements, and their bytes.

use std::str::FromStr;

use derive_more::Display;
use half::{bf16, f16};

use crate::{
    bad_input,
    error::{Error, Result, listed, quoted},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display)]
#[display("{}", self.name())]
pub enum Datatype {
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Fp16,
    Bf16,
    Fp32,
    Fp64,
}

/// One element of a tensor, in a type wide enough for it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Element {
    Bool(bool),
    Integer(i128),
    Float(f64),
}

impl Element {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Bool(value) => f64::from(value),
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

impl Datatype {
    pub const ALL: [Self; 13] = [
        Self::Bool,
        Self::Uint8,
        Self::Uint16,
        Self::Uint32,
        Self::Uint64,
        Self::Int8,
        Self::Int16,
        Self::Int32,
        Self::Int64,
        Self::Fp16,
        Self::Bf16,
        Self::Fp32,
        Self::Fp64,
    ];

    /// The name in the Open Inference Protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "BOOL",
            Self::Uint8 => "UINT8",
            Self::Uint16 => "UINT16",
            Self::Uint32 => "UINT32",
            Self::Uint64 => "UINT64",
            Self::Int8 => "INT8",
            Self::Int16 => "INT16",
            Self::Int32 => "INT32",
            Self::Int64 => "INT64",
            Self::Fp16 => "FP16",
            Self::Bf16 => "BF16",
            Self::Fp32 => "FP32",
            Self::Fp64 => "FP64",
        }
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::Uint8 | Self::Int8 => 1,
            Self::Uint16 | Self::Int16 | Self::Fp16 | Self::Bf16 => 2,
            Self::Uint32 | Self::Int32 | Self::Fp32 => 4,
            Self::Uint64 | Self::Int64 | Self::Fp64 => 8,
        }
    }

    /// The type of a mean of such numbers.
    pub fn of_mean(self) -> Self {
        if self.is_float() { self } else { Self::Fp32 }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Fp16 | Self::Bf16 | Self::Fp32 | Self::Fp64)
    }

    fn is_signed_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64)
    }

    /// Reads the little-endian element that `bytes` starts with.
    #[inline]
    pub(super) fn read(self, bytes: &[u8]) -> Element {
        fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
            bytes.first_chunk().copied().unwrap_or([0; N])
        }
        match self {
            Self::Bool => Element::Bool(first(bytes) != [0]),
            Self::Uint8 => Element::Integer(u8::from_le_bytes(first(bytes)).into()),
            Self::Uint16 => Element::Integer(u16::from_le_bytes(first(bytes)).into()),
            Self::Uint32 => Element::Integer(u32::from_le_bytes(first(bytes)).into()),
            Self::Uint64 => Element::Integer(u64::from_le_bytes(first(bytes)).into()),
            Self::Int8 => Element::Integer(i8::from_le_bytes(first(bytes)).into()),
            Self::Int16 => Element::Integer(i16::from_le_bytes(first(bytes)).into()),
            Self::Int32 => Element::Integer(i32::from_le_bytes(first(bytes)).into()),
            Self::Int64 => Element::Integer(i64::from_le_bytes(first(bytes)).into()),
            Self::Fp16 => Element::Float(f16::from_le_bytes(first(bytes)).into()),
            Self::Bf16 => Element::Float(bf16::from_le_bytes(first(bytes)).into()),
            Self::Fp32 => Element::Float(f32::from_le_bytes(first(bytes)).into()),
            Self::Fp64 => Element::Float(f64::from_le_bytes(first(bytes))),
        }
    }

    /// Appends `element`, and says whether this datatype can hold it. Floats round, but never
    /// overflow; nothing else changes.
    #[inline]
    #[must_use]
    pub fn write(self, element: Element, bytes: &mut Vec<u8>) -> bool {
        macro_rules! float {
            ($convert:expr) => {{
                let wide = element.as_f64();
                let narrow = $convert(wide);
                bytes.extend_from_slice(&narrow.to_le_bytes());
                narrow.is_finite() || !wide.is_finite()
            }};
        }
        match self {
            Self::Fp16 => float!(f16::from_f64),
            Self::Bf16 => float!(bf16::from_f64),
            Self::Fp32 => float!(|wide| wide as f32),
            Self::Fp64 => float!(|wide: f64| wide),
            _ => {
                let value = match element {
                    Element::Bool(value) => i128::from(value),
                    Element::Integer(value) => value,
                    Element::Float(_) => return false,
                };
                bytes.extend_from_slice(&value.to_le_bytes()[..self.size()]);
                let bits = if self == Self::Bool { 1 } else { 8 * self.size() };
                let least = if self.is_signed_integer() { -(1 << (bits - 1)) } else { 0 };
                (least..least + (1 << bits)).contains(&value)
            }
        }
    }
}

impl FromStr for Datatype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|datatype| datatype.name() == name).ok_or_else(|| {
            let name = quoted(name);
            let choices = listed(Self::ALL);
            bad_input!("a tensor cannot have datatype {name}; use one of {choices}")
        })
    }
}

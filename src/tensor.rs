//! Tensors in host memory, as plain data.

use std::{fmt, ops::Range, str::FromStr};

use bytes::{Buf, Bytes};
use half::{bf16, f16};

use crate::error::{Error, Kind, Result, listed, quoted};

pub const MAX_RANK: usize = 32;
const MAX_STRINGS: usize = 1_000_000;

/// An empty tensor takes no bytes, so nothing else bounds its other axes.
const MAX_EMPTY_EXTENT: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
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
    fn read(self, bytes: &[u8]) -> Element {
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

impl fmt::Display for Datatype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for Datatype {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|datatype| datatype.name() == name).ok_or_else(|| {
            let (name, choices) = (quoted(name), listed(Self::ALL));
            Error::bad_input(format!("a tensor cannot have datatype {name}; use one of {choices}"))
        })
    }
}

/// Row-major and little-endian. Its bytes always match its shape.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostTensor {
    datatype: Datatype,
    shape: Vec<usize>,
    data: Bytes,
}

/// The number of elements in a shape that a caller chose.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(Error::bad_input(format!("a tensor has at most {MAX_RANK} axes")));
    }
    let is_empty = shape.contains(&0);
    let limit = if is_empty { MAX_EMPTY_EXTENT } else { usize::MAX / 16 };
    let extent = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size.max(1)));
    match extent {
        Some(extent) if extent <= limit => Ok(if is_empty { 0 } else { extent }),
        _ => Err(Error::bad_input(format!("shape {shape:?} is too large"))),
    }
}

impl HostTensor {
    pub fn new(datatype: Datatype, shape: Vec<usize>, data: impl Into<Bytes>) -> Result<Self> {
        let data = data.into();
        let needed = element_count(&shape)? * datatype.size();
        if needed != data.len() {
            return Err(Error::bad_input(format!(
                "{datatype} of shape {shape:?} takes {needed} bytes, but {} were given",
                data.len()
            )));
        }
        // Any other byte in a C++ bool is undefined behaviour.
        if datatype == Datatype::Bool && data.iter().any(|&byte| byte > 1) {
            return Err(Error::bad_input("each byte of a BOOL tensor must be 0 or 1"));
        }
        Ok(Self { datatype, shape, data })
    }

    pub fn from_floats(shape: Vec<usize>, values: &[f32]) -> Result<Self> {
        Self::new(
            Datatype::Fp32,
            shape,
            values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>(),
        )
    }

    /// `None` when the datatype cannot hold an element, or their number does not fit the shape.
    pub fn from_elements(
        datatype: Datatype,
        shape: Vec<usize>,
        mut elements: impl Iterator<Item = Element>,
    ) -> Option<Self> {
        let mut data = Vec::with_capacity(elements.size_hint().0 * datatype.size());
        let all_fit = elements.all(|element| datatype.write(element, &mut data));
        Self::new(datatype, shape, data).ok().filter(|_| all_fit)
    }

    /// The elements that `strides` pick out of `data`. `None` if they reach past it, or outnumber it.
    pub fn strided(
        datatype: Datatype,
        shape: Vec<usize>,
        strides: &[usize],
        data: &Bytes,
    ) -> Option<Self> {
        let (count, size) = (element_count(&shape).ok()?, datatype.size());
        if strides.len() != shape.len() || count * size > data.len() {
            return None;
        }
        let is_in_order = |axis: usize| {
            shape[axis] <= 1 || strides[axis] == shape[axis + 1..].iter().product::<usize>()
        };
        if (0..shape.len()).all(is_in_order) {
            return Self::new(datatype, shape, data.slice(..count * size)).ok();
        }
        let mut picked = Vec::with_capacity(count * size);
        for index in 0..count {
            let (mut rest, mut offset) = (index, 0_usize);
            for (length, stride) in shape.iter().zip(strides).rev() {
                offset = offset.saturating_add(stride.saturating_mul(rest % length));
                rest /= length;
            }
            picked.extend_from_slice(data.get(offset.checked_mul(size)?..)?.get(..size)?);
        }
        Self::new(datatype, shape, picked).ok()
    }

    /// `None` unless it is a matrix.
    pub fn transposed(&self) -> Option<Self> {
        let [rows, columns] = self.shape[..] else { return None };
        Self::strided(self.datatype, vec![columns, rows], &[1, columns], &self.data)
    }

    pub fn datatype(&self) -> Datatype {
        self.datatype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn data(&self) -> &Bytes {
        &self.data
    }

    /// The size of axis 0, which a scalar lacks.
    pub fn rows(&self) -> Option<usize> {
        self.shape.first().copied()
    }

    pub fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    pub fn elements(&self) -> impl ExactSizeIterator<Item = Element> + DoubleEndedIterator + '_ {
        self.data.chunks_exact(self.datatype.size()).map(|bytes| self.datatype.read(bytes))
    }

    pub fn reshaped(&self, shape: Vec<usize>) -> Result<Self> {
        Self::new(self.datatype, shape, self.data.clone())
    }

    /// A view of some rows, which must exist.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        let row_bytes = self.row_shape().iter().product::<usize>() * self.datatype.size();
        Self {
            datatype: self.datatype,
            shape: [&[rows.len()], self.row_shape()].concat(),
            data: self.data.slice(rows.start * row_bytes..rows.end * row_bytes),
        }
    }

    /// Some places along one axis, which must exist. No other bytes are touched.
    pub fn pick(&self, axis: usize, ranges: &[Range<usize>]) -> Self {
        if let (0, [rows]) = (axis, ranges) {
            return self.slice_rows(rows.clone());
        }
        let step = self.shape[axis + 1..].iter().product::<usize>() * self.datatype.size();
        let (mut shape, mut data) = (self.shape.clone(), Vec::new());
        for outer in self.data.chunks_exact((self.shape[axis] * step).max(1)) {
            ranges
                .iter()
                .for_each(|own| data.extend_from_slice(&outer[own.start * step..own.end * step]));
        }
        shape[axis] = ranges.iter().map(Range::len).sum();
        Self { datatype: self.datatype, shape, data: data.into() }
    }

    /// The shape of `parts` joined along axis 0, if their rows are alike. One part keeps its own.
    pub fn joined_shape(parts: &[&Self]) -> Option<Vec<usize>> {
        let [first, rest @ ..] = parts else { return None };
        let mut shape = first.shape.clone();
        for part in rest {
            if part.datatype != first.datatype || part.row_shape() != first.row_shape() {
                return None;
            }
            *shape.first_mut()? += part.rows()?;
        }
        Some(shape)
    }

    pub fn join(parts: &[&Self]) -> Option<Self> {
        let shape = Self::joined_shape(parts)?;
        let data = parts.iter().map(|part| &part.data[..]).collect::<Vec<_>>().concat();
        Some(Self { datatype: parts[0].datatype, shape, data: data.into() })
    }
}

/// What is known of an input or output. An axis of -1 has any size.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorSpec {
    pub name: String,
    pub datatype: Datatype,
    pub shape: Vec<i64>,
}

impl TensorSpec {
    /// Describes tensors of this shape, with any number of rows.
    pub fn with_any_rows(name: &str, datatype: Datatype, shape: &[usize]) -> Self {
        let sizes = shape.iter().enumerate();
        let shape = sizes.map(|(axis, &size)| if axis == 0 { -1 } else { size as i64 }).collect();
        Self { name: name.to_owned(), datatype, shape }
    }

    pub fn allows(&self, shape: &[usize]) -> bool {
        self.shape.len() == shape.len()
            && self.shape.iter().zip(shape).all(|(&want, &got)| want < 0 || want as usize == got)
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {} {:?}", self.name, self.datatype, self.shape)
    }
}

/// A v2 input or output.
#[derive(Debug, Clone)]
pub struct Named {
    pub name: String,
    pub content: Content,
}

#[derive(Debug, Clone)]
pub enum Content {
    Numbers(HostTensor),
    /// The datatype BYTES.
    Strings {
        shape: Vec<usize>,
        elements: Vec<Bytes>,
    },
}

impl Content {
    pub fn datatype_name(&self) -> &'static str {
        if let Self::Numbers(tensor) = self { tensor.datatype().name() } else { "BYTES" }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Numbers(tensor) => tensor.shape(),
            Self::Strings { shape, .. } => shape,
        }
    }

    /// In the protocol's binary form, where each of the strings follows its length.
    pub fn to_raw(&self) -> Bytes {
        match self {
            Self::Numbers(tensor) => tensor.data().clone(),
            Self::Strings { elements, .. } => {
                let mut raw = Vec::new();
                for element in elements {
                    raw.extend((element.len() as u32).to_le_bytes());
                    raw.extend_from_slice(element);
                }
                raw.into()
            }
        }
    }

    pub fn from_raw(datatype: &str, shape: Vec<usize>, mut raw: Bytes) -> Result<Self> {
        if datatype != "BYTES" {
            return HostTensor::new(datatype.parse()?, shape, raw).map(Self::Numbers);
        }
        let mut elements = Vec::new();
        while !raw.is_empty() {
            let length = raw
                .try_get_u32_le()
                .ok()
                .map(|length| length as usize)
                .filter(|&length| length <= raw.len());
            let length = length.ok_or_else(|| {
                Error::bad_input("an element's length passes its binary_data_size")
            })?;
            if elements.len() == MAX_STRINGS {
                let message = format!("a BYTES tensor has at most {MAX_STRINGS} elements");
                return Err(Error::new(Kind::TooLarge, message));
            }
            elements.push(raw.split_to(length));
        }
        Ok(Self::Strings { shape, elements })
    }
}

//! Tensors in host memory, as plain data.

mod datatype;
mod named;
mod quantization;

use std::ops::Range;

use bytes::Bytes;
pub use datatype::{Datatype, Element};
use derive_more::Display;
pub use named::{Content, Named, check_string_count, split_strings};
pub use quantization::Quantization;

use crate::{bad_input, bail, error::Result};

pub const MAX_RANK: usize = 32;

/// An empty tensor takes no bytes, so nothing else bounds its other axes.
const MAX_EMPTY_EXTENT: usize = 1 << 20;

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
        bail!("a tensor has at most {MAX_RANK} axes");
    }
    let is_empty = shape.contains(&0);
    let limit = if is_empty { MAX_EMPTY_EXTENT } else { usize::MAX / 16 };
    let extent = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size.max(1)));
    match extent {
        Some(extent) if extent <= limit => Ok(if is_empty { 0 } else { extent }),
        _ => Err(bad_input!("shape {shape:?} is too large")),
    }
}

impl HostTensor {
    pub fn new(datatype: Datatype, shape: Vec<usize>, data: impl Into<Bytes>) -> Result<Self> {
        let data = data.into();
        let needed = element_count(&shape)? * datatype.size();
        if needed != data.len() {
            bail!(
                "{datatype} of shape {shape:?} takes {needed} bytes, but {} were given",
                data.len()
            );
        }
        // Any other byte in a C++ bool is undefined behaviour.
        if datatype == Datatype::Bool && data.iter().any(|&byte| byte > 1) {
            bail!("each byte of a BOOL tensor must be 0 or 1");
        }
        Ok(Self { datatype, shape, data })
    }

    pub fn from_floats(shape: Vec<usize>, values: &[f32]) -> Result<Self> {
        let data: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::new(Datatype::Fp32, shape, data)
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
        let count = element_count(&shape).ok()?;
        let size = datatype.size();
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
            let mut rest = index;
            let mut offset = 0_usize;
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

    /// A view of one row, which must exist, without its axis.
    pub fn row(&self, index: usize) -> Self {
        Self { shape: self.row_shape().to_vec(), ..self.slice_rows(index..index + 1) }
    }

    /// Some places along one axis, which must exist. No other bytes are touched.
    pub fn pick(&self, axis: usize, ranges: &[Range<usize>]) -> Self {
        if let (0, [rows]) = (axis, ranges) {
            return self.slice_rows(rows.clone());
        }
        let step = self.shape[axis + 1..].iter().product::<usize>() * self.datatype.size();
        let mut data = Vec::new();
        for outer in self.data.chunks_exact((self.shape[axis] * step).max(1)) {
            for range in ranges {
                data.extend_from_slice(&outer[range.start * step..range.end * step]);
            }
        }
        let mut shape = self.shape.clone();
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
#[derive(Debug, Clone, PartialEq, Eq, Display)]
#[display("{name} {datatype} {shape:?}")]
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

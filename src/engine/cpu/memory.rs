//! Tensors as plain memory.

use berth_kernels::{Dense, Float};
use tch::{Kind, Tensor};

use crate::{Fault, options::Result};

pub fn float_of(tensor: &Tensor) -> Result<Float> {
    let is_plain = tensor.device() == tch::Device::Cpu && tensor.is_contiguous();
    match tensor.f_kind()? {
        Kind::Float if is_plain => Ok(Float::Fp32),
        Kind::BFloat16 if is_plain => Ok(Float::Bf16),
        Kind::Half if is_plain => Ok(Float::Fp16),
        _ => Err(Fault::Rejected("a kernel was given a tensor that is not plain memory".into())),
    }
}

/// The tensor must have passed [`float_of`].
pub fn bytes_of(tensor: &Tensor) -> *mut [u8] {
    let length = tensor.numel() * tensor.kind().elt_size_in_bytes();
    let start =
        if length == 0 { std::ptr::dangling_mut::<f32>() } else { tensor.data_ptr().cast() };
    std::ptr::slice_from_raw_parts_mut(start.cast(), length)
}

/// A weight that any thread may read.
pub struct Plain {
    _owner: Tensor,
    bytes: *const [u8],
    float: Float,
    width: usize,
}

// SAFETY: only its bytes are shared, and nothing writes to a weight once it has loaded.
unsafe impl Sync for Plain {}
// SAFETY: the bytes belong to the tensor, which can be sent.
unsafe impl Send for Plain {}

impl Plain {
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.f_contiguous()?;
        let float = float_of(&tensor)?;
        let width = tensor.size().last().map_or(1, |&width| width as usize);
        Ok(Self { bytes: bytes_of(&tensor), float, width, _owner: tensor })
    }

    pub fn dense(&self) -> Dense<'_> {
        // SAFETY: they live as long as the tensor.
        Dense { float: self.float, bytes: unsafe { &*self.bytes }, width: self.width }
    }

    pub fn floats(&self) -> &[f32] {
        assert_eq!(self.float, Float::Fp32);
        bytemuck::cast_slice(self.dense().bytes)
    }
}

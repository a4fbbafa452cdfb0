//! Where a model's tensors live, and in what type.

use berth_checkpoint::{Norm, Shape};
use berth_core::tensor::{Datatype, HostTensor};
use tch::{Kind, Tensor, kind::Element};

use crate::{Fault, shim_gpu, transfer};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Copy)]
pub struct TensorOptions {
    pub kind: Kind,
    pub device: tch::Device,
}

impl TensorOptions {
    pub fn upload(self, tensor: &HostTensor) -> Result<Tensor> {
        let copy = transfer::to_torch(&[tensor])?;
        Ok(copy.f_to_device(self.device)?.f_to_kind(self.kind)?)
    }

    /// A linear layer's weight becomes outputs by inputs, however it was stored, and a norm's becomes
    /// what it multiplies by.
    pub fn upload_weight(self, tensor: &HostTensor, shape: Shape) -> Result<Tensor> {
        Ok(match shape {
            Shape::Linear { is_transposed: true, .. } => {
                self.upload(tensor)?.f_transpose(0, 1)?.f_contiguous()?
            }
            // In a half type, the sum would lose most of the weight's digits.
            Shape::Norm { norm: Norm::RmsPlusOne(_), .. } => {
                Self { kind: Kind::Float, ..self }.upload(tensor)?.f_add_scalar(1.0)?
            }
            _ => self.upload(tensor)?,
        })
    }

    /// What is added to the scores of attention.
    pub fn mask(self, hidden: &Tensor) -> Result<Tensor> {
        let mut zeros = Tensor::f_zeros(hidden.size(), (self.kind, self.device))?;
        Ok(zeros.f_masked_fill_(hidden, f64::NEG_INFINITY)?)
    }

    pub fn indices(self, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        self.send(&Vec::from_iter(values.into_iter().map(|value| value as i64)))
    }

    /// The host does not wait for a GPU, as it would if the values were in its usual memory.
    pub fn send<T: Element>(self, values: &[T]) -> Result<Tensor> {
        let plain = Tensor::f_from_slice(values)?;
        if self.device == tch::Device::Cpu {
            return Ok(plain);
        }
        shim_gpu::upload(&shim_gpu::pin(&plain)?, self.device)
    }

    /// A matrix whose values are not yet set.
    pub fn empty(self, rows: usize, width: usize) -> Result<Tensor> {
        Ok(Tensor::f_empty([rows as i64, width as i64], (self.kind, self.device))?)
    }

    pub fn is_cpu_fp32(self) -> bool {
        self.kind == Kind::Float && self.device == tch::Device::Cpu
    }
}

pub fn kind_of(datatype: Datatype) -> Kind {
    match datatype {
        Datatype::Fp16 => Kind::Half,
        Datatype::Bf16 => Kind::BFloat16,
        _ => Kind::Float,
    }
}

//! What a model computes in, and how it keeps each weight.

use std::fmt;

use berth_checkpoint::{ModuleId, Shape, Shard, Storage, Stored};
use berth_core::{
    bad_input,
    device::GpuKernels,
    error::Result,
    tensor::{Datatype, Quantization},
};
use berth_kernels::{Isa, Storage as Packing};

#[derive(Clone, Copy)]
pub struct Precision {
    pub datatype: Datatype,
    quantization: Option<Quantization>,
    /// `None` where libtorch does all the work.
    pub(crate) isa: Option<Isa>,
    /// `None` on a CPU that does not stand in for a GPU.
    pub(crate) gpu_kernels: Option<GpuKernels>,
}

/// How one weight is kept.
#[derive(Clone, Copy)]
pub enum Form {
    Dense(Datatype),
    Packed(Isa, Packing),
}

impl Precision {
    pub fn new(
        datatype: Datatype,
        quantization: Option<Quantization>,
        gpu_kernels: GpuKernels,
        is_on_cpu: bool,
    ) -> Result<Self> {
        if is_on_cpu && gpu_kernels == GpuKernels::On {
            return Err(bad_input!("--gpu-kernels is on, but the model is on a CPU"));
        }
        let is_on_cpu = is_on_cpu && gpu_kernels != GpuKernels::Emulated;
        let gpu_kernels = (!is_on_cpu).then_some(gpu_kernels);
        let isa = (is_on_cpu && datatype == Datatype::Fp32).then(Isa::best).flatten();
        if isa.is_some() || quantization.is_none() {
            return Ok(Self { datatype, quantization, isa, gpu_kernels });
        }
        let reason = match (is_on_cpu, datatype) {
            _ if gpu_kernels == Some(GpuKernels::Emulated) => {
                "--gpu-kernels emulated stands in for a GPU"
            }
            (false, _) => "it is for CPUs, and the model is on a GPU",
            (true, Datatype::Fp32) => "it needs a CPU with AVX2 or NEON",
            (true, _) => "it goes only with --dtype fp32",
        };
        Err(bad_input!("--quantize int8 cannot be used: {reason}"))
    }

    /// With kernels, a weight stays as its format has it, which loses nothing and is less to read.
    pub(crate) fn form_of(self, stored: &Stored, id: ModuleId, storage: Storage) -> Form {
        let Some(isa) = self.isa else { return Form::Dense(self.datatype) };
        let packing = match storage {
            Storage::Int8 => Packing::Int8,
            Storage::Float(Datatype::Bf16) => Packing::Bf16,
            Storage::Float(Datatype::Fp16) => Packing::Fp16,
            Storage::Float(_) => Packing::Fp32,
        };
        match (stored.main_user(id).shape, packing) {
            (Shape::Linear { .. }, _) => Form::Packed(isa, packing),
            (Shape::Embedding { .. }, Packing::Bf16) => Form::Dense(Datatype::Bf16),
            (Shape::Embedding { .. }, Packing::Fp16) => Form::Dense(Datatype::Fp16),
            _ => Form::Dense(self.datatype),
        }
    }

    /// The bytes that a shard's weights take.
    pub fn size_of(self, stored: &Stored, shard: &Shard) -> u64 {
        let mut size = 0;
        for id in 0..stored.parameters.len() {
            let Some(part) = shard.part(stored, id) else { continue };
            size += part.bias.map_or(0, |bias| bias.elements().len() * self.datatype.size());
            let Some(weight) = part.weight else { continue };
            size += match self.form_of(stored, id, weight.storage()) {
                Form::Dense(datatype) => weight.value_count() * datatype.size(),
                Form::Packed(_, packing) => packing.size_of(weight.value_count()),
            };
        }
        size as u64
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(isa) = self.isa else { return write!(formatter, "in {}", self.datatype) };
        let kept = match self.quantization {
            Some(Quantization::Int8) => "in 8 bits",
            None => "as saved",
        };
        write!(formatter, "{kept}, with sums in {} by {} kernels", self.datatype, isa.name())
    }
}

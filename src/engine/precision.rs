//! What a model computes in, and how it keeps each weight.

use std::fmt;

use berth_checkpoint::{ModuleId, Shape, Shard, Storage, Stored, spec::TableUsage};
use berth_core::{
    bad_input,
    device::GpuKernels,
    error::Result,
    tensor::{Datatype, Quantization},
};
use berth_kernels::{Isa, Storage as Packing, best_isa};

use crate::coded;

#[derive(Clone, Copy)]
pub struct Precision {
    pub datatype: Datatype,
    quantization: Option<Quantization>,
    /// How the checkpoint's own files are quantised.
    format: Option<&'static str>,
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
    /// As levels and scales, for the kernels or else for libtorch.
    Coded(Option<Isa>),
}

impl Precision {
    pub fn new(
        stored: &Stored,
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
        // The kernels have no products of tokens with distances.
        let mut relative = stored.spec.attentions().filter_map(|each| each.relative.as_ref());
        let has_kernels = relative.all(|each| matches!(each.usage, TableUsage::Bias));
        let isa = (is_on_cpu && has_kernels).then(best_isa).flatten();
        if let Some(refused) = quantization.filter(|_| isa.is_some() && datatype != Datatype::Fp32)
        {
            let name = refused.name();
            return Err(bad_input!(
                "--quantize {name} cannot be used: on a CPU, it goes only with --dtype fp32"
            ));
        }
        Ok(Self { datatype, quantization, format: stored.format, isa, gpu_kernels })
    }

    /// What passes from one layer to the next.
    pub(crate) fn compute_type(self) -> Datatype {
        if self.isa.is_some() { Datatype::Fp32 } else { self.datatype }
    }

    /// What the KV cache and adapters' low-rank matrices are kept in.
    pub fn cache_type(self) -> Datatype {
        match self.quantization.filter(|_| self.isa.is_some()) {
            Some(Quantization::Int8 | Quantization::W8a8 | Quantization::Int4) => Datatype::Fp16,
            Some(Quantization::Nf4) | None => self.datatype,
        }
    }

    pub(crate) fn has_gpu_kernels(self) -> bool {
        matches!(self.gpu_kernels, Some(GpuKernels::On | GpuKernels::Emulated))
    }

    fn is_quantized(self) -> bool {
        self.quantization.is_some() || self.format.is_some()
    }

    /// What this CPU would gain by, if the model is exact.
    pub fn faster(self) -> Option<&'static str> {
        let isa = self.isa.filter(|_| self.datatype == Datatype::Fp32 && !self.is_quantized())?;
        Some(match isa.has_bf16() {
            true => "with --dtype bf16 or --quantize w8a8 on this CPU, at a small cost in accuracy",
            false => "with --quantize w8a8 on this CPU, at a small cost in accuracy",
        })
    }

    /// With kernels, a weight stays as its format has it, which loses nothing and is less to read.
    pub(crate) fn form_of(self, stored: &Stored, id: ModuleId, storage: Storage) -> Form {
        if let Shape::Parameter { .. } = stored.main_user(id).shape {
            return Form::Dense(Datatype::Fp32);
        }
        let Some(isa) = self.isa else {
            let is_float = matches!(storage, Storage::Float(_));
            return if is_float { Form::Dense(self.datatype) } else { Form::Coded(None) };
        };
        let packing = match (storage, self.datatype) {
            (Storage::Coded | Storage::Rounded(Quantization::Nf4), _) => {
                return Form::Coded(Some(isa));
            }
            (Storage::Rounded(Quantization::Int8), _) => Packing::Int8,
            (Storage::Rounded(Quantization::W8a8), _) => Packing::W8a8,
            (Storage::Rounded(Quantization::Int4), _) => Packing::Int4,
            // A projection's modules share one rounding of their rows.
            (_, Datatype::Bf16) if isa.has_bf16() && !self.is_quantized() => Packing::Bf16Pairs,
            (_, Datatype::Bf16) | (Storage::Float(Datatype::Bf16), Datatype::Fp32) => Packing::Bf16,
            (_, Datatype::Fp16) | (Storage::Float(Datatype::Fp16), _) => Packing::Fp16,
            (Storage::Float(_), _) => Packing::Fp32,
        };
        match (stored.main_user(id).shape, packing) {
            (Shape::Linear { .. }, _) => Form::Packed(isa, packing),
            (Shape::Embedding { .. }, Packing::Bf16 | Packing::Bf16Pairs) => {
                Form::Dense(Datatype::Bf16)
            }
            (Shape::Embedding { .. }, Packing::Fp16) => Form::Dense(Datatype::Fp16),
            _ => Form::Dense(Datatype::Fp32),
        }
    }

    /// The bytes that a shard's weights take.
    pub fn size_of(self, stored: &Stored, shard: &Shard) -> u64 {
        let mut size = 0;
        for id in 0..stored.parameters.len() {
            let Some(part) = shard.part(stored, id) else { continue };
            size += part.bias.map_or(0, |bias| bias.elements().len() * self.compute_type().size());
            let Some(weight) = part.weight else { continue };
            size += match self.form_of(stored, id, weight.storage()) {
                Form::Dense(datatype) => weight.value_count() * datatype.size(),
                Form::Packed(_, packing) => {
                    berth_kernels::Packing::Plain(packing).size_of(weight.shape().of_matrix())
                }
                Form::Coded(isa) => coded::size_of(&weight, isa.is_some()),
            };
        }
        size as u64
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let saved = self.format.or(self.quantization.map(Quantization::name));
        let Some(isa) = self.isa else {
            return match saved {
                Some(format) => {
                    write!(formatter, "in {format}, for rows in {}", self.datatype)
                }
                None => write!(formatter, "in {}", self.datatype),
            };
        };
        let kept = match (self.quantization, self.datatype) {
            (Some(Quantization::Int8), _) => "in 8 bits".into(),
            (Some(Quantization::W8a8), _) => "in 8 bits, as are their inputs".into(),
            (Some(Quantization::Int4), _) => "in 4 bits, and their inputs in 8".into(),
            (Some(Quantization::Nf4), _) => "in NF4".into(),
            (None, _) if let Some(format) = self.format => format!("as saved, in {format}"),
            (None, Datatype::Fp32) => "as saved".into(),
            (None, half) => format!("in {half}"),
        };
        write!(formatter, "{kept}, with sums in {} by {} kernels", Datatype::Fp32, isa.name())
    }
}

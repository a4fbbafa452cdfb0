//! A layer's weight in the form that its device multiplies fastest, and the one matrix product that
//! every family's time goes into.

use std::sync::Arc;

use half::{bf16, f16};
use tch::{Kind, TchError, Tensor};

use super::{
    kernels::{self, Isa, Packed, Product, Storage},
    layer::{Place, Result},
    transfer::{floats, floats_mut},
};
use crate::{
    checkpoint::{ModuleId, Modules, Shape, Slice, Stored},
    tensor::{Datatype, HostTensor},
};

/// What a model computes in, and how it keeps its weights.
#[derive(Clone, Copy)]
pub struct Precision {
    pub datatype: Datatype,
    is_quantised: bool,
    /// `None` where libtorch does all the work.
    pub(super) isa: Option<Isa>,
}

/// How one weight is kept.
#[derive(Clone, Copy)]
pub enum Form {
    Dense(Datatype),
    Packed(Isa, Storage),
}

impl Precision {
    /// The error says why it cannot be quantised.
    pub fn new(
        datatype: Datatype,
        is_quantised: bool,
        is_on_cpu: bool,
    ) -> std::result::Result<Self, &'static str> {
        let isa = (is_on_cpu && datatype == Datatype::Fp32).then(Isa::best).flatten();
        match isa {
            None if is_quantised && !is_on_cpu => Err("it is for CPUs, and the model is on a GPU"),
            None if is_quantised && datatype != Datatype::Fp32 => {
                Err("it goes only with --dtype fp32")
            }
            None if is_quantised => Err("it needs a CPU with AVX2 or NEON"),
            _ => Ok(Self { datatype, is_quantised, isa }),
        }
    }

    /// With kernels, a weight stays as it was saved, which loses nothing and is less to read.
    pub(super) fn form_of(self, stored: &Stored, id: ModuleId, saved: Datatype) -> Form {
        let Modules { all, embedding, scorer, is_tied, .. } = &*stored.modules;
        let is_scorer_too = id == *embedding && *is_tied && stored.parameters[*scorer].is_some();
        let (module, Some(isa)) = (&all[if is_scorer_too { *scorer } else { id }], self.isa) else {
            return Form::Dense(self.datatype);
        };
        match (module.shape, saved) {
            // An encoder's heads are small, and their errors would reach the scores undamped.
            (Shape::Linear { .. }, _) if self.is_quantised && !module.is_optional => {
                Form::Packed(isa, Storage::Int8)
            }
            (Shape::Linear { .. }, Datatype::Bf16) => Form::Packed(isa, Storage::Bf16),
            (Shape::Linear { .. }, Datatype::Fp16) => Form::Packed(isa, Storage::Fp16),
            (Shape::Linear { .. }, _) => Form::Packed(isa, Storage::Fp32),
            (Shape::Embedding { .. }, Datatype::Bf16 | Datatype::Fp16) => Form::Dense(saved),
            _ => Form::Dense(self.datatype),
        }
    }

    /// The bytes that a shard's weights take.
    pub fn size_of(self, stored: &Stored, slice: &Slice) -> u64 {
        let size = |(id, saved, weights, biases)| {
            biases * self.datatype.size()
                + match self.form_of(stored, id, saved) {
                    Form::Dense(datatype) => weights * datatype.size(),
                    Form::Packed(_, storage) => storage.size_of(weights),
                }
        };
        slice.counts(stored).map(size).sum::<usize>() as u64
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kept = if self.is_quantised { "in 8 bits" } else { "as saved" };
        match self.isa {
            Some(isa) => write!(
                formatter,
                "{kept}, with sums in {} by {} kernels",
                self.datatype,
                isa.name()
            ),
            None => write!(formatter, "in {}", self.datatype),
        }
    }
}

pub fn kind_of(datatype: Datatype) -> Kind {
    match datatype {
        Datatype::Fp16 => Kind::Half,
        Datatype::Bf16 => Kind::BFloat16,
        _ => Kind::Float,
    }
}

/// A linear layer's is outputs by inputs, however it was stored.
pub enum Matrix {
    Dense(Tensor),
    Packed(Arc<Packed>),
}

impl Matrix {
    pub fn load(weight: &HostTensor, shape: Shape, form: Form, place: Place) -> Result<Self> {
        let (isa, storage) = match form {
            Form::Dense(datatype) => {
                return Place { kind: kind_of(datatype), ..place }
                    .upload_weight(weight, shape)
                    .map(Self::Dense);
            }
            Form::Packed(isa, storage) => (isa, storage),
        };
        let (size, &[first, second]) = (weight.datatype().size(), weight.shape()) else {
            return Err(TchError::Torch("a weight is not a matrix".into()));
        };
        let is_transposed = matches!(shape, Shape::Linear { is_transposed: true, .. });
        let (sides, [start, step]) = if is_transposed {
            ([second, first], [1, second])
        } else {
            ([first, second], [second, 1])
        };
        let read = |output: usize, row: &mut [f32]| {
            let places =
                row.iter_mut().zip(weight.data()[output * start * size..].chunks(step * size));
            match weight.datatype() {
                Datatype::Bf16 => places
                    .for_each(|(wide, at)| *wide = bf16::from_le_bytes([at[0], at[1]]).to_f32()),
                Datatype::Fp16 => places
                    .for_each(|(wide, at)| *wide = f16::from_le_bytes([at[0], at[1]]).to_f32()),
                Datatype::Fp32 => {
                    places.for_each(|(wide, at)| *wide = bytemuck::pod_read_unaligned(&at[..4]))
                }
                _ => places.for_each(|(wide, at)| {
                    *wide = bytemuck::pod_read_unaligned::<f64>(&at[..8]) as f32
                }),
            }
        };
        let packed = Packed::new(isa, storage, sides, read);
        Ok(Self::Packed(Arc::new(packed.ok_or_else(|| TchError::Torch("out of memory".into()))?)))
    }

    pub fn share(&self) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.shallow_clone()),
            Self::Packed(packed) => Self::Packed(packed.clone()),
        }
    }

    /// Some of its rows, in the type that the model computes in.
    pub fn rows(&self, indices: &[usize], place: Place) -> Result<Tensor> {
        match self {
            Self::Dense(all) => all
                .f_index_select(0, &place.indices(indices.iter().copied())?)?
                .f_to_kind(place.kind),
            Self::Packed(packed) => {
                let mut rows = place.empty(indices.len(), packed.inputs)?;
                for (row, &index) in
                    floats_mut(&mut rows)?.chunks_exact_mut(packed.inputs).zip(indices)
                {
                    packed.read(index, row);
                }
                Ok(rows)
            }
        }
    }

    /// For a packed one this is a copy.
    pub fn dense(&self, place: Place) -> Result<Tensor> {
        match self {
            Self::Dense(all) => Ok(all.shallow_clone()),
            Self::Packed(packed) => self.rows(&Vec::from_iter(0..packed.outputs), place),
        }
    }
}

/// `x · weightᵀ + bias` for each. Packed ones share one call.
pub fn products(
    x: &Tensor,
    all: &[(&Matrix, Option<&Tensor>)],
    place: Place,
) -> Result<Vec<Tensor>> {
    let (x, rows) = (x.f_contiguous()?, x.size2()?.0 as usize);
    let begin = |&(weight, bias): &(&Matrix, Option<&Tensor>)| match weight {
        Matrix::Packed(packed) => place.empty(rows, packed.outputs),
        Matrix::Dense(weight) => {
            bias.iter().try_fold(dense_product(&x, weight, place)?, |mut y, bias| y.f_add_(bias))
        }
    };
    let (mut results, mut packed) =
        (all.iter().map(begin).collect::<Result<Vec<_>>>()?, Vec::new());
    for (&(weight, bias), y) in all.iter().zip(&mut results) {
        if let Matrix::Packed(weights) = weight {
            packed.push(Product {
                weights,
                bias: bias.map(floats).transpose()?,
                outputs: floats_mut(y)?,
            });
        }
    }
    if !packed.is_empty() {
        kernels::multiply(floats(&x)?, packed);
    }
    Ok(results)
}

pub fn dense_product(x: &Tensor, weight: &Tensor, place: Place) -> Result<Tensor> {
    if !place.is_cpu_fp32() {
        return x.f_linear(weight, None::<&Tensor>);
    }
    // MKL is up to twice as fast with the weights on the left, and with two rows than with one.
    let rows = x.size()[0];
    let x = if rows == 1 { Tensor::f_cat(&[x, x], 0)? } else { x.shallow_clone() };
    weight.f_mm(&x.f_transpose(0, 1)?)?.f_transpose(0, 1)?.f_narrow(0, 0, rows)?.f_contiguous()
}

//! A layer's weight in the form that its device multiplies fastest.

use std::sync::Arc;

use berth_checkpoint::WeightPart;
use berth_kernels::Packed;
use tch::Tensor;

use crate::{
    Fault,
    coded::{self, CodedMatrix},
    narrow::NarrowMatrix,
    options::{Result, TensorOptions, kind_of},
    precision::Form,
    transfer::floats_mut,
};

/// A linear layer's is outputs by inputs, however it was stored.
pub enum Matrix {
    Dense(Tensor),
    Packed(Arc<Packed>),
    Coded(Arc<CodedMatrix>),
    Narrow(Arc<NarrowMatrix>),
}

impl Matrix {
    pub fn load(weight: &WeightPart<'_>, form: Form, options: TensorOptions) -> Result<Self> {
        let shape = weight.shape();
        let packed = match (form, weight.floats(), weight.levels()) {
            (Form::Dense(datatype), Some(floats), _) => {
                let options = TensorOptions { kind: kind_of(datatype), ..options };
                return options.upload_weight(&floats.to_tensor(), shape).map(Self::Dense);
            }
            (Form::Packed(isa, packing), Some(floats), _) => {
                Packed::new(isa, packing, shape.of_matrix(), &|row, values| {
                    floats.read(row, values)
                })
            }
            (Form::Coded(Some(isa)), _, Some(levels)) => coded::pack(isa, &levels, shape),
            (Form::Coded(None), _, Some(levels)) => {
                return Ok(Self::Coded(Arc::new(CodedMatrix::upload(&levels, shape, options)?)));
            }
            _ => return Err(Fault::Rejected("a weight cannot be kept in its form".into())),
        };
        Ok(Self::Packed(Arc::new(packed.ok_or(Fault::OutOfMemory)?)))
    }

    /// For a weight that is only multiplied by.
    pub fn narrowed(self, options: TensorOptions) -> Self {
        let Self::Coded(coded) = &self else { return self };
        NarrowMatrix::of(coded, options).map_or(self, |narrow| Self::Narrow(Arc::new(narrow)))
    }

    pub fn share(&self) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.shallow_clone()),
            Self::Packed(packed) => Self::Packed(packed.clone()),
            Self::Coded(coded) => Self::Coded(coded.clone()),
            Self::Narrow(narrow) => Self::Narrow(narrow.clone()),
        }
    }

    /// Some of its rows, in the type that the model computes in.
    pub fn rows(&self, indices: &Tensor, options: TensorOptions) -> Result<Tensor> {
        match self {
            Self::Dense(all) => Ok(all.f_index_select(0, indices)?.f_to_kind(options.kind)?),
            Self::Coded(coded) => coded.rows(indices, options.kind),
            Self::Narrow(narrow) => Ok(narrow.expand(options)?.f_index_select(0, indices)?),
            Self::Packed(packed) => {
                let indices = Vec::<i64>::try_from(indices)?;
                let mut rows = options.empty(indices.len(), packed.inputs)?;
                let values = floats_mut(&mut rows)?;
                for (row, index) in values.chunks_exact_mut(packed.inputs).zip(indices) {
                    packed.read(index as usize, row);
                }
                Ok(rows)
            }
        }
    }

    /// Unless it is dense, this is a copy.
    pub fn dense(&self, options: TensorOptions) -> Result<Tensor> {
        match self {
            Self::Dense(all) => Ok(all.shallow_clone()),
            Self::Packed(packed) => self.rows(&options.indices(0..packed.outputs)?, options),
            Self::Coded(coded) => coded.expand(options),
            Self::Narrow(narrow) => narrow.expand(options),
        }
    }

    pub fn multiply(&self, x: &Tensor, options: TensorOptions) -> Result<Tensor> {
        match self {
            Self::Narrow(narrow) => narrow.multiply(x),
            _ => dense_product(&x.f_contiguous()?, &self.dense(options)?, options),
        }
    }
}

pub fn dense_product(x: &Tensor, weight: &Tensor, options: TensorOptions) -> Result<Tensor> {
    if !options.is_cpu_fp32() {
        return Ok(x.f_linear(weight, None::<&Tensor>)?);
    }
    // MKL is up to twice as fast with the weights on the left, and with two rows than with one.
    let rows = x.size()[0];
    let x = if rows == 1 { Tensor::f_cat(&[x, x], 0)? } else { x.shallow_clone() };
    let y = weight.f_mm(&x.f_transpose(0, 1)?)?.f_transpose(0, 1)?;
    Ok(y.f_narrow(0, 0, rows)?.f_contiguous()?)
}

//! A layer's weight in the form that its device multiplies fastest, and the one matrix product that
//! every family's time goes into.

use std::sync::Arc;

use berth_checkpoint::WeightPart;
use berth_kernels::{Packed, Product};
use tch::Tensor;

use crate::{
    Fault,
    options::{Result, TensorOptions, kind_of},
    precision::Form,
    transfer::{floats, floats_mut},
};

/// A linear layer's is outputs by inputs, however it was stored.
pub enum Matrix {
    Dense(Tensor),
    Packed(Arc<Packed>),
}

impl Matrix {
    pub fn load(weight: &WeightPart<'_>, form: Form, options: TensorOptions) -> Result<Self> {
        match form {
            Form::Dense(datatype) => {
                let tensor =
                    weight.to_tensor().map_err(|error| Fault::BadInput(error.to_string()))?;
                let options = TensorOptions { kind: kind_of(datatype), ..options };
                options.upload_weight(&tensor, weight.shape()).map(Self::Dense)
            }
            Form::Packed(isa, packing) => {
                let read = |row, values: &mut [f32]| weight.read(row, values);
                let packed = Packed::new(isa, packing, weight.shape().of_matrix(), read);
                Ok(Self::Packed(Arc::new(packed.ok_or(Fault::OutOfMemory)?)))
            }
        }
    }

    pub fn share(&self) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.shallow_clone()),
            Self::Packed(packed) => Self::Packed(packed.clone()),
        }
    }

    /// Some of its rows, in the type that the model computes in.
    pub fn rows(&self, indices: &Tensor, options: TensorOptions) -> Result<Tensor> {
        match self {
            Self::Dense(all) => Ok(all.f_index_select(0, indices)?.f_to_kind(options.kind)?),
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

    /// For a packed one this is a copy.
    pub fn dense(&self, options: TensorOptions) -> Result<Tensor> {
        match self {
            Self::Dense(all) => Ok(all.shallow_clone()),
            Self::Packed(packed) => self.rows(&options.indices(0..packed.outputs)?, options),
        }
    }
}

/// `x · weightᵀ + bias` for each. Packed ones share one call.
pub fn products(
    x: &Tensor,
    all: &[(&Matrix, Option<&Tensor>)],
    options: TensorOptions,
) -> Result<Vec<Tensor>> {
    let x = x.f_contiguous()?;
    let rows = x.size2()?.0 as usize;
    let begin = |&(weight, bias): &(&Matrix, Option<&Tensor>)| match weight {
        Matrix::Packed(packed) => options.empty(rows, packed.outputs),
        Matrix::Dense(weight) => {
            let mut y = dense_product(&x, weight, options)?;
            Ok(if let Some(bias) = bias { y.f_add_(bias)? } else { y })
        }
    };
    let mut results = all.iter().map(begin).collect::<Result<Vec<_>>>()?;
    let mut packed = Vec::new();
    for (&(weight, bias), y) in all.iter().zip(&mut results) {
        if let Matrix::Packed(weights) = weight {
            let bias = bias.map(floats).transpose()?;
            packed.push(Product { weights, bias, outputs: floats_mut(y)? });
        }
    }
    if !packed.is_empty() {
        berth_kernels::multiply(floats(&x)?, packed);
    }
    Ok(results)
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

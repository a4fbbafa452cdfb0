//! The pooling of an adapter that brings its own. It is done on the host, since it is not part of the
//! model.

use std::path::Path;

use berth_core::error::{Error, Result};

use crate::{
    activation::Activation, json_file::JsonFile, spec::Pooling, unclaimed::check_floats,
    weights::Tensors,
};

pub enum HostStage {
    Dense { weight: Vec<f32>, bias: Vec<f32>, is_tanh: bool },
    UnitLength,
}

impl HostStage {
    /// `width` is that of its input, and becomes that of its output.
    pub(super) fn dense(folder: &Path, config: &JsonFile, width: &mut usize) -> Result<Self> {
        config.refuse_set(&["use_residual"])?;
        let activation = Activation::read(config, "activation_function", Activation::Tanh)?;
        if ![Activation::Identity, Activation::Tanh].contains(&activation) {
            return Err(config.unimplemented("activation_function"));
        }
        let outputs = config.size("out_features")?;
        let Tensors { path, by_name } = Tensors::map_checkpoint(folder)?;
        let floats = |name: &str, shape: &[usize]| -> Result<Vec<f32>> {
            let missing = || Error::bad_file(&path, format_args!("the tensor {name} is missing"));
            let tensor = by_name.get(name).ok_or_else(missing)?;
            check_floats(name, tensor, shape).map_err(|cause| Error::bad_file(&path, cause))?;
            Ok(tensor.elements().map(|element| element.as_f64() as f32).collect())
        };
        Ok(Self::Dense {
            weight: floats("linear.weight", &[outputs, std::mem::replace(width, outputs)])?,
            bias: if config.or("bias", true)? {
                floats("linear.bias", &[outputs])?
            } else {
                vec![0.0; outputs]
            },
            is_tanh: activation == Activation::Tanh,
        })
    }

    pub fn apply(&self, vector: &[f32]) -> Vec<f32> {
        let dot = |other: &[f32]| vector.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
        match self {
            Self::UnitLength => {
                let length = dot(vector).sqrt().max(1e-12);
                vector.iter().map(|value| value / length).collect()
            }
            Self::Dense { weight, bias, is_tanh } => {
                let sums = weight.chunks(vector.len()).zip(bias).map(|(row, bias)| dot(row) + bias);
                sums.map(|sum| if *is_tanh { sum.tanh() } else { sum }).collect()
            }
        }
    }
}

impl Pooling {
    /// `states` has a row of this width for each token, from the one at position `first`.
    pub fn apply(self, states: &[f32], width: usize, first: usize) -> Vec<f32> {
        let count = states.len() / width;
        let shares = || (first + 1..=first + count).map(|share| share as f32);
        let pool = |column: usize| {
            let values = states[column..].iter().step_by(width).copied();
            match self {
                Self::Cls => states[column],
                Self::LastToken => states[states.len() - width + column],
                Self::Max => values.fold(f32::NEG_INFINITY, f32::max),
                Self::Mean => values.sum::<f32>() / count as f32,
                Self::PatchMean => values.skip(1).sum::<f32>() / (count - 1) as f32,
                Self::RootMean => values.sum::<f32>() / (count as f32).sqrt(),
                Self::WeightedMean => {
                    values.zip(shares()).map(|(value, share)| value * share).sum::<f32>()
                        / shares().sum::<f32>()
                }
            }
        };
        (0..width).map(pool).collect()
    }
}

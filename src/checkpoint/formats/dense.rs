//! Plain floats, which stay in the type that they were saved in.

use berth_core::{
    error::Result,
    tensor::{Datatype, HostTensor},
};
use half::{bf16, f16};

use crate::{modules::Module, unclaimed::Unclaimed};

#[derive(Clone)]
pub struct Dense {
    pub tensor: HostTensor,
    /// How many values lie between neighbouring rows, and columns.
    strides: [usize; 2],
}

impl Dense {
    /// A matrix of these rows and columns, which the tensor may have the other way round.
    pub fn new(tensor: HostTensor, [rows, columns]: [usize; 2], is_transposed: bool) -> Self {
        Self { tensor, strides: if is_transposed { [1, rows] } else { [columns, 1] } }
    }

    pub fn take(module: &Module, tensors: &mut Unclaimed) -> Result<Self> {
        let shape = module.shape.of_weight();
        let tensor = match module.is_unweighted {
            true => HostTensor::from_floats(shape, &vec![1.0; module.shape.outputs()])?,
            false => tensors.take_floats(&module.weight_name(), &shape)?,
        };
        Ok(Self::new(tensor, module.shape.of_matrix(), module.shape.is_transposed()))
    }

    /// Fills `values` from one row, starting at `column`.
    pub fn read(&self, row: usize, column: usize, values: &mut [f32]) {
        let start = row * self.strides[0] + column * self.strides[1];
        match self.tensor.datatype() {
            Datatype::Bf16 => {
                self.widen(start, values, |bytes| bf16::from_le_bytes(bytes).to_f32())
            }
            Datatype::Fp16 => self.widen(start, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Datatype::Fp32 => self.widen(start, values, f32::from_le_bytes),
            _ => self.widen(start, values, |bytes| f64::from_le_bytes(bytes) as f32),
        }
    }

    pub fn at(&self, row: usize, column: usize) -> f32 {
        let mut value = [0.0];
        self.read(row, column, &mut value);
        value[0]
    }

    fn widen<const SIZE: usize>(
        &self,
        start: usize,
        values: &mut [f32],
        widen: impl Fn([u8; SIZE]) -> f32,
    ) {
        let stored = self.tensor.data().as_chunks().0[start..].iter().step_by(self.strides[1]);
        for (value, bytes) in values.iter_mut().zip(stored) {
            *value = widen(*bytes);
        }
    }
}

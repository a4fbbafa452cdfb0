//! Plain floats, which stay in the type that they were saved in.

use std::sync::Arc;

use berth_core::{
    error::Result,
    tensor::{Datatype, HostTensor},
};
use half::{bf16, f16};

use super::format::{Format, Storage, StoredWeight};
use crate::{
    json_file::JsonFile,
    modules::{Module, Shape},
    unclaimed::Unclaimed,
};

pub const FORMAT: Format = Format { method: None, take };

struct Dense {
    tensor: HostTensor,
    /// How many values lie between neighbouring rows, and columns.
    strides: [usize; 2],
}

pub fn take(
    _: &JsonFile,
    module: &Module,
    tensors: &mut Unclaimed,
) -> Result<Arc<dyn StoredWeight>> {
    let tensor =
        tensors.take_floats(&format!("{}.weight", module.path), &module.shape.of_weight())?;
    let [rows, columns] = module.shape.of_matrix();
    let strides = if module.shape.is_transposed() { [1, rows] } else { [columns, 1] };
    Ok(Arc::new(Dense { tensor, strides }))
}

impl Dense {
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

impl StoredWeight for Dense {
    fn storage(&self) -> Storage {
        Storage::Float(self.tensor.datatype())
    }

    fn read(&self, row: usize, column: usize, values: &mut [f32]) {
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

    fn to_tensor(&self, _: Shape) -> Result<HostTensor> {
        Ok(self.tensor.clone())
    }
}

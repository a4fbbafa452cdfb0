//! What a format provides.

use std::sync::Arc;

use berth_core::{
    error::Result,
    tensor::{Datatype, HostTensor, Quantization},
};

use crate::{
    json_file::JsonFile,
    modules::{Module, Shape},
    unclaimed::Unclaimed,
};

pub struct Format {
    /// The `quant_method` that `config.json` names it by.
    pub method: Option<&'static str>,
    /// Takes the tensors that make one module's weight, and checks their shapes.
    pub take: fn(&JsonFile, &Module, &mut Unclaimed) -> Result<Arc<dyn StoredWeight>>,
}

/// How the engine is to keep a weight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Float(Datatype),
    /// With a scale for each group of a row's values.
    Rounded(Quantization),
}

/// A matrix with the rows and columns of [`Shape::of_matrix`].
pub trait StoredWeight: Send + Sync {
    fn storage(&self) -> Storage;

    /// Fills `values` from one row, starting at `column`.
    fn read(&self, row: usize, column: usize, values: &mut [f32]);

    /// All of it, in the order of [`Shape::of_weight`], for a device where libtorch multiplies.
    fn to_tensor(&self, shape: Shape) -> Result<HostTensor> {
        let [rows, columns] = shape.of_matrix();
        let mut values = vec![0.0; rows * columns];
        for (row, values) in values.chunks_exact_mut(columns).enumerate() {
            self.read(row, 0, values);
        }
        let matrix = HostTensor::from_floats(vec![rows, columns], &values)?;
        let transposed = shape.is_transposed().then(|| matrix.transposed()).flatten();
        transposed.unwrap_or(matrix).reshaped(shape.of_weight())
    }
}

//! What one module does to a few rows that have one adapter, or none.

use std::sync::Arc;

use berth_checkpoint::{Norm, Projection, Shape};
use berth_kernels::{self as kernels, Isa, Packed};

use super::memory::Plain;
use crate::{lora::LayerAdapter, matrix::Matrix, options::Result};

pub struct Layer {
    isa: Isa,
    pub shape: Shape,
    /// A linear layer's weight, unless only adapters bring one.
    pub packed: Option<Arc<Packed>>,
    /// A norm's weight, or a parameter.
    values: Option<Plain>,
    bias: Option<Plain>,
}

/// A [`LayerAdapter`] as plain memory.
pub struct Change {
    pub outputs: usize,
    weight: Option<Plain>,
    rows: Option<(Vec<i64>, Plain)>,
    low_rank: Option<[Plain; 2]>,
    gain: Option<Plain>,
    offset: Option<Plain>,
}

impl Layer {
    pub fn new(isa: Isa, layer: &crate::layer::Layer) -> Result<Self> {
        let shape = layer.shape;
        let (packed, values) = match (&layer.weight, shape) {
            (Matrix::Packed(packed), _) => (Some(packed.clone()), None),
            (Matrix::Dense(values), Shape::Norm { .. } | Shape::Parameter { .. }) => {
                (None, Some(Plain::new(values)?))
            }
            (Matrix::Dense(_) | Matrix::Coded(_) | Matrix::Narrow(_), _) => (None, None),
        };
        Ok(Self {
            isa,
            shape,
            packed,
            values,
            bias: layer.bias.as_ref().map(Plain::new).transpose()?,
        })
    }

    pub fn matrix(&self) -> &Packed {
        self.packed.as_deref().expect("a branch's linear layers are packed")
    }

    pub fn values(&self) -> &[f32] {
        self.values.as_ref().expect("a spec takes another module for a parameter").floats()
    }

    /// Adds the adapter's change and the bias to the base's product of `x`. Each row of that starts
    /// `stride` after the last in `y`.
    pub fn finish(&self, change: Option<&Change>, x: &[f32], y: &mut [f32], stride: usize) {
        let usual = self.shape.outputs();
        if let Some(change) = change {
            change.multiply(self.isa, x, y, stride);
        }
        let outputs = change.map_or(usual, |change| change.outputs);
        for row in y.chunks_mut(stride) {
            let row = &mut row[..outputs];
            if let Some(change) = change {
                change.finish(self.isa, row);
            }
            // A resized head gets none of the base's bias.
            if let Some(bias) = self.bias.as_ref().filter(|_| outputs == usual) {
                kernels::add(self.isa, row, bias.floats());
            }
        }
    }

    /// In place, over each run of its width.
    pub fn norm(&self, change: Option<&Change>, rows: &mut [f32]) {
        let replaced = change.and_then(|change| change.weight.as_ref());
        let (Shape::Norm { width, norm }, Some(scale)) =
            (self.shape, replaced.or(self.values.as_ref()))
        else {
            panic!("a spec takes another module for a norm");
        };
        let is_centred = matches!(norm, Norm::Layer(_));
        for row in rows.chunks_exact_mut(width) {
            match norm {
                Norm::Layer(epsilon) | Norm::Rms(epsilon) | Norm::RmsPlusOne(epsilon) => {
                    kernels::normalise(self.isa, row, scale.floats(), epsilon as f32, is_centred)
                }
                Norm::Scale => kernels::multiply_each(self.isa, row, scale.floats()),
            }
            if let Some(bias) = &self.bias {
                kernels::add(self.isa, row, bias.floats());
            }
            if let Some(change) = change {
                change.finish(self.isa, row);
            }
        }
    }
}

/// The matrix that rounds a projection's rows for all that want them rounded.
pub fn encoder<'a>(layers: &'a [Layer], projection: &Projection) -> &'a Packed {
    let mut matrices = projection.modules.iter().map(|&module| layers[module].matrix());
    matrices
        .find(|matrix| matrix.encoded_width() > 0)
        .unwrap_or(layers[projection.modules[0]].matrix())
}

impl Change {
    pub fn new(adapter: &LayerAdapter) -> Result<Self> {
        let plain = |tensor: &Option<_>| tensor.as_ref().map(Plain::new).transpose();
        let rows = match &adapter.rows {
            Some(rows) => Some((Vec::try_from(&rows.indices)?, Plain::new(&rows.values)?)),
            None => None,
        };
        let low_rank = match &adapter.low_rank {
            Some((a, b)) => Some([Plain::new(a)?, Plain::new(b)?]),
            None => None,
        };
        Ok(Self {
            outputs: adapter.outputs as usize,
            weight: plain(&adapter.weight)?,
            rows,
            low_rank,
            gain: plain(&adapter.gain)?,
            offset: plain(&adapter.offset)?,
        })
    }

    pub fn replaces_weight(&self) -> bool {
        self.weight.is_some()
    }

    fn multiply(&self, isa: Isa, x: &[f32], y: &mut [f32], stride: usize) {
        if let Some(weight) = &self.weight {
            kernels::multiply_dense(isa, x, weight.dense(), y, stride);
        }
        if let Some((indices, rows)) = &self.rows {
            for (row, &index) in indices.iter().enumerate() {
                kernels::multiply_dense(
                    isa,
                    x,
                    rows.dense().row(row),
                    &mut y[index as usize..],
                    stride,
                );
            }
        }
        if let Some(pair) = &self.low_rank {
            kernels::add_low_rank(isa, x, pair.each_ref().map(Plain::dense), y, stride);
        }
    }

    fn finish(&self, isa: Isa, row: &mut [f32]) {
        if let Some(gain) = &self.gain {
            kernels::multiply_each(isa, row, gain.floats());
        }
        if let Some(offset) = &self.offset {
            kernels::add(isa, row, offset.floats());
        }
    }
}

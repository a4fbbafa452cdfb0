//! One module's weight: a matrix with the rows and columns of [`crate::Shape::of_matrix`].

use berth_core::{
    error::Result,
    tensor::{Datatype, Quantization},
};

use super::{coded::Coded, dense::Dense, rounded};
use crate::modules::Module;

pub enum StoredWeight {
    Dense(Dense),
    /// `--quantize`. The CPU's kernels round the floats as they pack them, so that a shard's groups
    /// are its own. All else takes the levels.
    Rounded(Dense, Quantization, Coded),
    Coded(Coded),
}

/// How the engine is to keep a weight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Float(Datatype),
    Rounded(Quantization),
    Coded,
}

impl StoredWeight {
    pub fn storage(&self) -> Storage {
        match self {
            Self::Dense(dense) => Storage::Float(dense.tensor.datatype()),
            Self::Rounded(_, quantization, _) => Storage::Rounded(*quantization),
            Self::Coded(_) => Storage::Coded,
        }
    }

    pub(crate) fn floats(&self) -> Option<&Dense> {
        match self {
            Self::Dense(dense) | Self::Rounded(dense, ..) => Some(dense),
            Self::Coded(_) => None,
        }
    }

    pub(crate) fn levels(&self) -> Option<&Coded> {
        match self {
            Self::Rounded(.., coded) | Self::Coded(coded) => Some(coded),
            Self::Dense(_) => None,
        }
    }

    pub(crate) fn round(&mut self, quantization: Quantization, module: &Module) -> Result<()> {
        if let Self::Dense(dense) = self {
            let levels = rounded::levels(dense.clone(), quantization, module)?;
            *self = Self::Rounded(dense.clone(), quantization, levels);
        }
        Ok(())
    }
}

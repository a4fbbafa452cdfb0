//! `--quantize`. The engine rounds each row as it packs it, so a shard's groups are its own.

use std::sync::Arc;

use berth_core::tensor::Quantization;

use super::format::{Storage, StoredWeight};

pub struct Rounded {
    pub weight: Arc<dyn StoredWeight>,
    pub quantization: Quantization,
}

impl StoredWeight for Rounded {
    fn storage(&self) -> Storage {
        Storage::Rounded(self.quantization)
    }

    fn read(&self, row: usize, column: usize, values: &mut [f32]) {
        self.weight.read(row, column, values);
    }
}

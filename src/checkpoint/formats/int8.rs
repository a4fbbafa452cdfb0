//! `--quantize int8`. The engine rounds each row as it packs it, so a shard's groups are its own.

use std::sync::Arc;

use super::format::{Storage, StoredWeight};

pub struct Int8(pub Arc<dyn StoredWeight>);

impl StoredWeight for Int8 {
    fn storage(&self) -> Storage {
        Storage::Int8
    }

    fn read(&self, row: usize, column: usize, values: &mut [f32]) {
        self.0.read(row, column, values);
    }
}

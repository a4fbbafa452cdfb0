//! What an encoder takes and gives, as plain data.

use berth_checkpoint::spec::Head;

pub struct Sequence {
    /// Never empty, within the model's length, and all in its adapter's vocabulary.
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    pub adapter: u64,
    pub head: Head,
    /// The tokens that its head reads, of which there is at least one.
    pub read: Vec<usize>,
}

/// One sequence's output: a row for each token that was read, or one in all if they were pooled.
pub struct Matrix {
    pub width: usize,
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks_exact(self.width)
    }
}

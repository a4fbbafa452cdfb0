//! What an encoder takes and gives, as plain data.

use berth_checkpoint::spec::Head;
use berth_core::media::Source;

pub struct Sequence {
    /// Within the model's length, and all in its adapter's vocabulary. Only an image has none.
    pub ids: Vec<u32>,
    pub types: Vec<u32>,
    pub image: Option<Source>,
    pub adapter: u64,
    pub head: Head,
    /// The tokens that its head reads, of which there is at least one.
    pub read: Vec<usize>,
}

impl Sequence {
    /// The rows that go through the blocks.
    pub fn length(&self) -> usize {
        self.image.as_ref().map_or(self.ids.len(), |image| image.length)
    }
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

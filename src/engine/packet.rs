//! All the small arrays of one step, which reach the device in one copy.

use std::ops::Range;

use bytemuck::NoUninit;
use tch::Tensor;

use crate::{
    options::{Result, TensorOptions},
    shim_gpu,
};

#[derive(Default)]
pub struct Packet {
    words: Vec<i32>,
}

impl Packet {
    pub fn zeros(count: usize) -> Self {
        Self { words: vec![0; count] }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Each item is whole words.
    pub fn write<T: NoUninit>(&mut self, at: usize, items: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(items);
        bytemuck::cast_slice_mut(&mut self.words[at..])[..bytes.len()].copy_from_slice(bytes);
    }

    pub fn push<T: NoUninit>(&mut self, items: &[T]) -> Range<usize> {
        let start = self.len();
        self.words.resize(start + size_of_val(items) / 4, 0);
        self.write(start, items);
        start..self.len()
    }

    pub fn push_indices(&mut self, indices: impl IntoIterator<Item = usize>) -> Range<usize> {
        let start = self.len();
        self.words.extend(indices.into_iter().map(|index| index as i32));
        start..self.len()
    }

    pub fn send(&self, options: TensorOptions) -> Result<Tensor> {
        options.send(&self.words)
    }

    /// To the start of a buffer.
    pub fn send_to(&self, buffer: &Tensor) -> Result<()> {
        let mut words = Tensor::f_from_slice(&self.words)?;
        if buffer.device().is_cuda() {
            words = shim_gpu::pin(&words)?;
        }
        shim_gpu::copy(&words, &part(buffer, &(0..self.len()))?)
    }
}

/// What was pushed there, of a packet that has been sent.
pub fn part(words: &Tensor, range: &Range<usize>) -> Result<Tensor> {
    Ok(words.f_narrow(0, range.start as i64, range.len() as i64)?)
}

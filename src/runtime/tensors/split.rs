//! A request that runs some rows at a time. Its answer grows by each slice, since joining them all
//! at the end would hold the lane for long.

use berth_core::{error::Result, infer::Response, tensor::HostTensor};

pub struct Split {
    pub rows_at_once: usize,
    /// The rows that have been answered.
    pub done: usize,
    /// What every slice's answer must be like, with no rows.
    pattern: Option<Response>,
    /// Of each output.
    data: Vec<Vec<u8>>,
}

impl Split {
    pub fn new(rows_at_once: usize) -> Self {
        Self { rows_at_once, done: 0, pattern: None, data: Vec::new() }
    }

    /// Whether it differs from the slices before it only in its number of rows.
    pub fn fits(&self, answer: &Response) -> bool {
        let is_alike = |(a, b)| HostTensor::joined_shape(&[a, b]).is_some();
        self.pattern.as_ref().is_none_or(|pattern| {
            pattern.layout == answer.layout
                && pattern.tensors.iter().zip(&answer.tensors).all(is_alike)
        })
    }

    /// Adds the answer to the next `rows`, of `total`.
    pub fn push(&mut self, answer: &Response, rows: usize, total: usize) {
        if self.pattern.is_none() {
            self.pattern = Some(answer.slice_rows(0..0));
            let room = |tensor: &HostTensor| Vec::with_capacity(tensor.data().len() / rows * total);
            self.data = answer.tensors.iter().map(room).collect();
        }
        for (data, tensor) in self.data.iter_mut().zip(&answer.tensors) {
            data.extend_from_slice(tensor.data());
        }
        self.done += rows;
    }

    /// `None` before the first slice.
    pub fn into_answer(self) -> Option<Result<Response>> {
        let Response { layout, tensors } = self.pattern?;
        let whole = |(empty, data): (&HostTensor, Vec<u8>)| {
            let shape = [&[self.done], empty.row_shape()].concat();
            HostTensor::new(empty.datatype(), shape, data)
        };
        let tensors = tensors.iter().zip(self.data).map(whole).collect::<Result<_>>();
        Some(tensors.map(|tensors| Response { layout, tensors }))
    }
}

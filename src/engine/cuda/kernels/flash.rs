//! libtorch's flash attention, over sequences of different lengths with no padding.

use tch::{Kind, Tensor};

use super::{
    attention::AttentionShape,
    heads::{Heads, plain_attention},
};
use crate::{
    cuda::toolkit::{Operation, Toolkit, difference, random},
    nvidia::driver::Context,
    options::{Result, TensorOptions},
    shim_gpu::{self, Ragged},
};

pub struct FlashAttention {
    shape: AttentionShape,
}

/// Each sequence's number of queries, and of keys.
pub fn ragged(lengths: &[[usize; 2]], options: TensorOptions) -> Result<[Ragged; 2]> {
    let side = |side: usize| -> Result<Ragged> {
        let mut starts = vec![0];
        for pair in lengths {
            starts.push(starts[starts.len() - 1] + pair[side] as i32);
        }
        let longest = lengths.iter().map(|pair| pair[side]).max().unwrap_or(0);
        Ok(Ragged { starts: options.send(&starts)?, longest })
    };
    Ok([side(0)?, side(1)?])
}

impl FlashAttention {
    /// Elsewhere, libtorch's other attention takes groups of sequences, with padding.
    pub fn is_possible(shape: AttentionShape, options: TensorOptions) -> Result<bool> {
        let tch::Device::Cuda(index) = options.device else { return Ok(false) };
        let Heads { size, .. } = shape.heads;
        Ok(Context::of(index)?.capability >= 80
            && options.kind != Kind::Float
            && size.is_multiple_of(8)
            && size <= 256
            && shape.soft_cap.is_none())
    }

    /// The inputs are tokens by heads by head size, and the answer has a flat row for each query.
    /// A sequence's queries are those of its last tokens.
    pub fn apply(&self, inputs: [&Tensor; 3], sequences: &[Ragged; 2]) -> Result<Tensor> {
        let AttentionShape { window, scale, .. } = self.shape;
        Ok(shim_gpu::flash_attention(inputs, sequences, window, scale)?.f_flatten(1, 2)?)
    }
}

impl Operation for FlashAttention {
    type Shape = AttentionShape;

    const NAME: &str = "flash attention";

    fn compile(_: &Toolkit, shape: AttentionShape) -> Result<Self> {
        Ok(Self { shape })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        let AttentionShape { heads, window, scale, .. } = self.shape;
        // Only a decoder has keys from before its queries.
        let earlier = if window.after == 0 { 40 } else { 0 };
        let lengths = [[3, 3], [150, 150 + earlier]];
        let width = heads.count() * heads.size;
        let (of_queries, exact_queries) = random(&[153, width], options)?;
        let (of_keys, exact_keys) = random(&[153 + earlier, width], options)?;
        let [queries, ..] = heads.split(&of_queries)?;
        let [_, keys, values] = heads.split(&of_keys)?;
        let output = self.apply([&queries, &keys, &values], &ragged(&lengths, options)?)?;

        let [queries, ..] = heads.split(&exact_queries)?;
        let [_, keys, values] = heads.split(&exact_keys)?;
        let of_sequence = |start, end| -> Result<Tensor> {
            let [queries, keys, values] =
                [&queries, &keys, &values].map(|all| all.f_slice(0, start, end, 1));
            plain_attention([&queries?, &keys?, &values?], window, scale, None)
        };
        difference(&output, &Tensor::f_cat(&[of_sequence(0, 3)?, of_sequence(3, i64::MAX)?], 0)?)
    }
}

//! What a decoder's attention shares with an encoder's.

use berth_kernels::{Heads, Isa, Memory, Span};
use tch::Tensor;

use crate::{
    options::Result,
    transfer::{floats, floats_mut},
};

/// A flat row for each token of `queries`, which are tokens by heads by head size.
pub fn empty_output(queries: &Tensor) -> Result<Tensor> {
    let (tokens, heads, size) = queries.size3()?;
    Ok(Tensor::f_empty([tokens, heads * size], (queries.kind(), queries.device()))?)
}

pub fn by_kernel(
    isa: Isa,
    queries: &Tensor,
    kv_heads: i64,
    memory: Memory<'_>,
    spans: &[Span],
    scale: f64,
) -> Result<Tensor> {
    let (_, query_heads, size) = queries.size3()?;
    let heads = Heads {
        query_heads: query_heads as usize,
        kv_heads: kv_heads as usize,
        size: size as usize,
        scale: scale as f32,
    };
    let mut output = empty_output(queries)?;
    berth_kernels::attend(isa, heads, floats(queries)?, memory, spans, floats_mut(&mut output)?);
    Ok(output)
}

/// The inputs and the answer are sequences by heads by tokens by head size.
pub fn by_libtorch([q, k, v]: [Tensor; 3], mask: &Option<Tensor>, scale: f64) -> Result<Tensor> {
    Ok(Tensor::f_scaled_dot_product_attention(&q, &k, &v, mask.as_ref(), 0.0, false, scale, false)?)
}

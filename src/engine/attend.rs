//! What a decoder's attention shares with an encoder's.

use tch::Tensor;

use crate::options::Result;

/// A flat row for each token of `queries`, which are tokens by heads by head size.
pub fn empty_output(queries: &Tensor) -> Result<Tensor> {
    let (tokens, heads, size) = queries.size3()?;
    Ok(Tensor::f_empty([tokens, heads * size], (queries.kind(), queries.device()))?)
}

/// The inputs and the answer are sequences by heads by tokens by head size.
pub fn by_libtorch([q, k, v]: [Tensor; 3], mask: &Option<Tensor>, scale: f64) -> Result<Tensor> {
    Ok(Tensor::f_scaled_dot_product_attention(&q, &k, &v, mask.as_ref(), 0.0, false, scale, false)?)
}

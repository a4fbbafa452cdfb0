//! A row of queries, then keys, then values, as one product makes it.

use berth_checkpoint::spec::{AttentionSpec, Window};
use tch::{Kind, Tensor};

use crate::options::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
}

impl Heads {
    pub fn of_shard(spec: &AttentionSpec, shards: usize) -> Self {
        Self { queries: spec.heads / shards, keys: spec.kv_heads / shards, size: spec.head_size }
    }

    pub fn count(self) -> usize {
        self.queries + 2 * self.keys
    }

    pub fn constants(&self) -> [(&'static str, &dyn std::fmt::Display); 3] {
        [("HEADS", &self.queries), ("KV_HEADS", &self.keys), ("HEAD_SIZE", &self.size)]
    }

    /// Views of the three parts, each as rows by heads by head size.
    pub fn split(self, rows: &Tensor) -> Result<[Tensor; 3]> {
        let all = rows.f_view([-1, self.count() as i64, self.size as i64])?;
        let queries = self.queries as i64;
        let keys = self.keys as i64;
        Ok([
            all.f_narrow(1, 0, queries)?,
            all.f_narrow(1, queries, keys)?,
            all.f_narrow(1, queries + keys, keys)?,
        ])
    }
}

/// Attention as it is defined, for the checks. The queries are those of one sequence's last tokens.
pub fn plain_attention(
    [queries, keys, values]: [&Tensor; 3],
    window: Window,
    scale: f64,
    soft_cap: Option<f64>,
) -> Result<Tensor> {
    let (rows, heads, _) = queries.size3()?;
    let (length, kv_heads, _) = keys.size3()?;
    let by_head = |part: &Tensor| {
        part.f_repeat_interleave_self_int(heads / kv_heads, 1, None)?.f_transpose(0, 1)
    };
    let mut scores = queries
        .f_transpose(0, 1)?
        .f_matmul(&by_head(keys)?.f_transpose(1, 2)?)?
        .f_mul_scalar(scale)?;
    if let Some(cap) = soft_cap {
        scores = scores.f_div_scalar(cap)?.f_tanh()?.f_mul_scalar(cap)?;
    }
    let reach = |count: usize| count.min(length as usize) as i64;
    let all = Tensor::f_ones([rows, length], (Kind::Bool, queries.device()))?;
    let seen = all
        .f_tril(length - rows + reach(window.after))?
        .f_triu(length - rows - reach(window.before))?;
    let weights = scores
        .f_masked_fill(&seen.f_logical_not()?, f64::NEG_INFINITY)?
        .f_softmax(-1, Kind::Float)?;
    Ok(weights.f_matmul(&by_head(values)?)?.f_transpose(0, 1)?.f_reshape([rows, -1])?)
}

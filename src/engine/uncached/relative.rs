//! What relative positions add to the scores of one layer, by libtorch.

use std::iter::repeat_n;

use berth_checkpoint::{
    ModuleId,
    spec::{AttentionSpec, RelativePositions, TableUsage},
};
use tch::Tensor;

use crate::{
    attend::own_biases,
    options::{Result, TensorOptions},
    weights::Weights,
};

pub struct RelativeScores {
    /// Queries by keys, for the longest sequence. It counts from the first bucket that is in use.
    buckets: Tensor,
    /// Heads by buckets.
    bias: Option<Tensor>,
    /// Sequences' runs by heads by head size by buckets, and already scaled.
    keys: Option<Tensor>,
    queries: Option<Tensor>,
    /// By sequence. A run is of neighbours with one adapter, which may change the keys and queries.
    runs: Vec<usize>,
    options: TensorOptions,
}

impl RelativeScores {
    /// `sequences` has the adapter and the length of each.
    pub fn new(
        weights: &Weights,
        spec: &AttentionSpec,
        relative: &RelativePositions,
        sequences: &[(u64, usize)],
    ) -> Result<Self> {
        let options = weights.options;
        let longest = sequences.iter().map(|&(_, length)| length).max().unwrap_or(1) as i64;
        let buckets = Vec::from_iter((1 - longest..longest).map(|at| relative.buckets.of(at)));
        let first = buckets.iter().copied().min().unwrap_or(0);
        let used = first..buckets.iter().copied().max().unwrap_or(0) + 1;
        let buckets = options.indices(buckets.iter().map(|bucket| bucket - first))?;
        let runs = Vec::from_iter(sequences.chunk_by(|a, b| a.0 == b.0));
        let mut scores = Self {
            buckets: buckets.f_unfold(0, longest, 1)?.f_flip([0])?,
            bias: None,
            keys: None,
            queries: None,
            runs: (0..runs.len()).flat_map(|run| repeat_n(run, runs[run].len())).collect(),
            options,
        };
        match relative.usage {
            TableUsage::Bias => {
                let table = own_biases(weights, relative)?;
                let rows = table.f_narrow(0, first as i64, used.len() as i64)?;
                scores.bias = Some(rows.f_transpose(0, 1)?);
            }
            TableUsage::Disentangled { norm, keys, queries } => {
                let segments = weights.segments(runs.iter().map(|run| (run[0].0, used.len())))?;
                let ids = options.indices(runs.iter().flat_map(|_| used.clone()))?;
                let states = weights.layers[relative.table].embed(&ids, &segments)?;
                let states = weights.norm(norm, states, &segments)?;
                let shape = [runs.len(), used.len(), spec.heads, spec.head_size].map(|n| n as i64);
                let project = |module: ModuleId| -> Result<Tensor> {
                    let flat = weights.linear(module, &states, &segments)?;
                    Ok(flat.f_mul_scalar(spec.scale)?.f_view(shape)?.f_permute([0, 2, 3, 1])?)
                };
                scores.keys = keys.map(project).transpose()?;
                scores.queries = queries.map(project).transpose()?;
            }
        }
        Ok(scores)
    }

    /// `queries` and `keys` are sequences by heads by tokens by head size, and `members` says which
    /// sequences. Both the mask and the answer are added to the scaled scores.
    pub fn add_to(
        &self,
        mask: Option<&Tensor>,
        [queries, keys]: [&Tensor; 2],
        members: &[usize],
    ) -> Result<Option<Tensor>> {
        let (sequences, heads, tokens, _) = queries.size4()?;
        let buckets = self.buckets.f_narrow(0, 0, tokens)?.f_narrow(1, 0, tokens)?;
        let runs = self.options.indices(members.iter().map(|&member| self.runs[member]))?;
        let meet = |own: &Tensor, table: &Tensor, buckets: &Tensor| {
            let buckets = buckets.f_expand([sequences, heads, -1, -1], false)?;
            own.f_matmul(&table.f_index_select(0, &runs)?)?.f_gather(3, &buckets, false)
        };
        let mut terms = Vec::from_iter(mask.map(Tensor::shallow_clone));
        if let Some(bias) = &self.bias {
            let flat = bias.f_index_select(1, &buckets.f_flatten(0, 1)?)?;
            terms.push(flat.f_view([1, heads, tokens, tokens])?);
        }
        if let Some(table) = &self.keys {
            terms.push(meet(queries, table, &buckets)?);
        }
        if let Some(table) = &self.queries {
            terms.push(meet(keys, table, &buckets.f_transpose(0, 1)?)?.f_transpose(2, 3)?);
        }
        let Some(last) = terms.pop() else { return Ok(None) };
        Ok(Some(terms.iter().try_fold(last, |sum, term| term.f_add(&sum))?.f_contiguous()?))
    }
}

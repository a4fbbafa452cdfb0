//! Steps that only decode, each as one CUDA graph over buffers that never move. A step is padded to
//! the next bucket of rows.

use berth_core::{cache::BLOCK_TOKENS, plan::Capacity};
use tch::{Kind, Tensor};

use super::fused::{Fused, Step, Workspace};
use crate::{
    all_reduce::AllReduce,
    cuda::{
        launcher::Graph,
        layout::{Batch, Extent, Layout},
        toolkit::Toolkit,
    },
    kv_cache::KvCache,
    options::Result,
    weights::Weights,
};

/// A larger step takes a GPU longer than it takes the host to launch.
const MAX_ROWS: usize = 512;

pub struct Graphs {
    /// From the smallest up.
    pub all: Vec<Bucket>,
    /// The step, as [`Batch::write`] has it, with room for its tokens.
    pub words: Tensor,
    stream: Tensor,
    _workspace: Workspace,
}

pub struct Bucket {
    pub extent: Extent,
    graph: Graph,
}

/// Each is at most a quarter more than the one before it, or eight more.
fn bucket_rows(sequences: usize) -> Vec<usize> {
    let most = sequences.min(MAX_ROWS);
    let next =
        |&rows: &usize| (rows < most).then(|| rows + rows.min(8).max((1 << rows.ilog2()) / 4));
    std::iter::successors(Some(1), next).map(|rows| rows.min(most)).collect()
}

impl Graphs {
    /// # Safety
    /// The kernels' weights and the cache outlive it, and never move.
    pub unsafe fn capture(
        fused: &Fused,
        weights: &Weights,
        cache: &KvCache,
        capacity: &Capacity,
        toolkit: &Toolkit,
    ) -> Result<Self> {
        let Weights { spec, options, .. } = weights;
        let rows = bucket_rows(capacity.sequences);
        let groups = capacity.layout.groups.len();
        let largest = Extent::of_bucket(rows[rows.len() - 1], groups, true);
        // The check of the graphs has a sequence with as many tokens as the largest has rows.
        let checked = groups * largest.rows.div_ceil(BLOCK_TOKENS);
        let blocks = capacity.layout.blocks_for(capacity.max_length).max(checked);
        let word_count = largest.most_words(blocks, &spec.stack.ropes) + 2 * largest.rows;
        let words = Tensor::f_zeros([word_count as i64], (Kind::Int, options.device))?;
        let stream = options.empty(largest.rows, spec.hidden())?.f_zero_()?;
        let workspace = fused.workspace(largest)?;
        let mut all = Vec::new();
        for (rows, has_adapters) in rows.into_iter().flat_map(|rows| [(rows, false), (rows, true)])
        {
            let extent = Extent::of_bucket(rows, groups, has_adapters);
            let layout = &Layout { extent, words: words.shallow_clone() };
            let step =
                Step { layout, workspace: &workspace, cache, all_reduce: &AllReduce::default() };
            let stream = stream.f_narrow(0, 0, rows as i64)?;
            // SAFETY: the caller's promise, and the buffers stay with the graphs.
            let graph =
                toolkit.launcher.capture(&mut || unsafe { fused.run(&stream, &step, None) })?;
            all.push(Bucket { extent, graph });
        }
        Ok(Self { all, words, stream, _workspace: workspace })
    }

    pub fn bucket_for(&self, batch: &Batch<'_>) -> Option<&Bucket> {
        let rows = batch.positions.len();
        let has_adapters = !batch.adapted.is_empty();
        let fits = |bucket: &&Bucket| {
            bucket.extent.rows >= rows && (bucket.extent.tiles > 0) == has_adapters
        };
        self.all.iter().find(fits).filter(|_| batch.single_tokens().len() == rows)
    }

    /// The answer is valid until the next call.
    ///
    /// # Safety
    /// `words` has a step of this bucket with the rows of `x`, whose slots and tables are there.
    pub unsafe fn run(&self, bucket: &Bucket, x: &Tensor) -> Result<Tensor> {
        let mut stream = self.stream.f_narrow(0, 0, x.size2()?.0)?;
        stream.f_copy_(x)?;
        (bucket.graph)()?;
        Ok(stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buckets_end_with_the_most_sequences() {
        assert_eq!(bucket_rows(1), [1]);
        assert_eq!(bucket_rows(100), [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 100]);
        assert_eq!(bucket_rows(9999).last(), Some(&MAX_ROWS));
    }
}

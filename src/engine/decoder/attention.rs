//! Attention over the paged KV cache, by libtorch.

use berth_checkpoint::spec::Window;
use berth_core::{cache::Table, plan::Chunk};
use tch::Tensor;

use crate::{
    attend::{self, Scoring},
    options::{Result, TensorOptions},
};

/// The most cached tokens, padding included, that sequences read in one call together.
pub const MAX_GATHERED: usize = 1 << 15;
/// Padding of up to this many tokens costs less than another call.
const FREE_PADDING: usize = 128;

/// How one step reaches the cache, in the layers that have one table and one window.
pub struct Access {
    /// Where each token's key and value go.
    slots: Tensor,
    groups: Vec<Group>,
}

/// Sequences that attend in one call: a chunk of a prompt, or many that each decode one token.
pub struct Group {
    sequences: i64,
    rows: Tensor,
    slots: Tensor,
    mask: Option<Tensor>,
}

/// What one chunk can see.
struct View<'a> {
    chunk: &'a Chunk,
    table: &'a Table,
    first_row: usize,
    first_key: usize,
}

impl View<'_> {
    fn keys(&self) -> usize {
        self.chunk.end() - self.first_key
    }
}

impl Access {
    /// `sharing` is the number of query heads for each head of keys.
    pub fn new(
        plan: &[Chunk],
        layer_group: usize,
        window: Window,
        sharing: usize,
        options: TensorOptions,
    ) -> Result<Self> {
        let mut views = Vec::new();
        let mut first_row = 0;
        for chunk in plan {
            let first_key = chunk.start.saturating_sub(window.before);
            views.push(View { chunk, table: &chunk.tables[layer_group], first_row, first_key });
            first_row += chunk.tokens.len();
        }
        let slots = plan.iter().flat_map(|chunk| chunk.slots(layer_group));
        Ok(Self { slots: options.indices(slots)?, groups: group(views, window, sharing, options)? })
    }

    /// Stores the keys and the values, and attends to the cache. All three inputs are tokens by
    /// heads by head size, and the answer has a flat row for each token.
    pub fn attend(
        &self,
        cache: &Tensor,
        [queries, keys, values]: [&Tensor; 3],
        scoring: &Scoring,
    ) -> Result<Tensor> {
        let mut cache = cache.shallow_clone();
        _ = cache.f_index_copy_(0, &self.slots, &Tensor::f_stack(&[keys, values], 1)?)?;
        gather_and_attend(&cache, queries, &self.groups, scoring)
    }
}

fn gather_and_attend(
    cache: &Tensor,
    queries: &Tensor,
    groups: &[Group],
    scoring: &Scoring,
) -> Result<Tensor> {
    let (_, heads, size) = queries.size3()?;
    let kv_heads = cache.size()[2];
    // The heads that share keys count as more queries, so that no key is copied for them.
    let shared_width = heads / kv_heads * size;
    let mut output = attend::empty_output(queries)?;
    for &Group { sequences, ref rows, ref slots, ref mask } in groups {
        let cached = cache.f_index_select(0, slots)?;
        let cached = cached.f_view([sequences, -1, 2, kv_heads, size])?;
        let cached = cached.f_permute([2, 0, 3, 1, 4])?;
        let queries = queries.f_index_select(0, rows)?;
        let queries = queries.f_view([sequences, -1, kv_heads, shared_width])?;
        let queries = queries.f_transpose(1, 2)?.f_reshape([sequences, kv_heads, -1, size])?;
        let mixed =
            attend::by_libtorch([queries, cached.f_get(0)?, cached.f_get(1)?], mask, scoring)?;
        let mixed = mixed.f_reshape([sequences, kv_heads, -1, shared_width])?;
        let mixed = mixed.f_transpose(1, 2)?.f_reshape([-1, heads * size])?;
        _ = output.f_index_copy_(0, rows, &mixed)?;
    }
    Ok(output)
}

fn group(
    mut views: Vec<View<'_>>,
    window: Window,
    sharing: usize,
    options: TensorOptions,
) -> Result<Vec<Group>> {
    views.sort_by_key(|view| (view.chunk.tokens.len(), view.keys()));
    let mut groups = Vec::new();
    let mut rest = &views[..];
    while let Some(shortest) = rest.first() {
        let fits = |&(count, view): &(usize, &View<'_>)| {
            view.chunk.tokens.len() == 1
                && view.keys() <= 2 * shortest.keys() + FREE_PADDING
                && count * view.keys() <= MAX_GATHERED
        };
        let (members, others) = rest.split_at((1..).zip(rest).take_while(fits).count().max(1));
        groups.push(Group::new(members, window, sharing, options)?);
        rest = others;
    }
    Ok(groups)
}

impl Group {
    fn new(
        views: &[View<'_>],
        window: Window,
        sharing: usize,
        options: TensorOptions,
    ) -> Result<Self> {
        let sequences = views.len() as i64;
        let longest = views.iter().map(View::keys).max().unwrap_or(0);
        let rows =
            views.iter().flat_map(|view| view.first_row..view.first_row + view.chunk.tokens.len());
        // Padding repeats a sequence's own last slot: an unwritten one could hold a NaN.
        let slots = views.iter().flat_map(|View { chunk, table, first_key, .. }| {
            (*first_key..first_key + longest)
                .map(|position| table.slot(position.min(chunk.end() - 1)))
        });
        let sees_all =
            views.iter().all(|view| view.chunk.tokens.len() == 1 && view.keys() == longest);
        let mask = || {
            let query_positions = views.iter().flat_map(|view| {
                let keys = view.chunk.start - view.first_key..view.keys();
                keys.flat_map(|key| std::iter::repeat_n(key, sharing))
            });
            let query_positions =
                options.indices(query_positions)?.f_view([sequences, 1, -1, 1])?;
            let keys = options.indices(0..longest)?;
            let mut hidden = keys.f_gt_tensor(&query_positions)?;
            if window.before < longest {
                let too_early =
                    keys.f_lt_tensor(&query_positions.f_sub_scalar(window.before as i64)?)?;
                hidden = hidden.f_logical_or(&too_early)?;
            }
            options.mask(&hidden)
        };
        let mask = (!sees_all).then(mask).transpose()?;
        Ok(Self { sequences, rows: options.indices(rows)?, slots: options.indices(slots)?, mask })
    }
}

//! Attention over the paged KV cache, by libtorch.

use std::{iter::repeat_n, ops::Range};

use berth_checkpoint::spec::{AttentionSpec, Buckets, Window};
use berth_core::{cache::Table, plan::Chunk};
use tch::Tensor;

use crate::{
    attend::{self, Scoring, own_biases},
    options::{Result, TensorOptions},
    weights::Weights,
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

/// Which keys a layer's queries see.
pub struct Reach {
    /// Cross-attention has no group of layers, and reads each chunk's source.
    pub group: Option<usize>,
    pub window: Window,
    /// The number of query heads for each head of keys.
    pub sharing: usize,
    pub sees_images_whole: bool,
    /// With a bias for each bucket and each head.
    pub relative: Option<(Buckets, Tensor)>,
}

impl Reach {
    pub fn new(weights: &Weights, spec: &AttentionSpec, group: Option<usize>) -> Result<Self> {
        let relative = match &spec.relative {
            Some(relative) => Some((relative.buckets.clone(), own_biases(weights, relative)?)),
            None => None,
        };
        let sharing = spec.heads / spec.kv_heads;
        Ok(Self {
            group,
            window: spec.window,
            sharing,
            sees_images_whole: weights.spec.sees_images_whole(),
            relative,
        })
    }
}

/// What one chunk can see.
struct View<'a> {
    chunk: &'a Chunk,
    table: &'a Table,
    first_row: usize,
    keys: Range<usize>,
}

impl Access {
    pub fn new(plan: &[Chunk], reach: &Reach, options: TensorOptions) -> Result<Self> {
        let mut views = Vec::new();
        let mut first_row = 0;
        for chunk in plan {
            let own = reach.group.map(|group| {
                (&chunk.tables[group], chunk.start.saturating_sub(reach.window.before)..chunk.end())
            });
            let of_source =
                chunk.source.as_ref().map(|cached| (&cached.table, 0..cached.source.length));
            views.extend(own.or(of_source).map(|(table, keys)| View {
                chunk,
                table,
                first_row,
                keys,
            }));
            first_row += chunk.tokens.len();
        }
        let slots = reach
            .group
            .into_iter()
            .flat_map(|group| plan.iter().flat_map(move |chunk| chunk.slots(group)));
        Ok(Self { slots: options.indices(slots)?, groups: group(views, reach, options)? })
    }

    /// Stores the keys and the values, if there are any after the queries, and attends to the cache.
    /// All are tokens by heads by head size, and the answer has a flat row for each token.
    pub fn attend(&self, cache: &Tensor, qkv: &[Tensor], scoring: &Scoring) -> Result<Tensor> {
        let mut cache = cache.shallow_clone();
        if let [_, keys, values] = qkv {
            _ = cache.f_index_copy_(0, &self.slots, &Tensor::f_stack(&[keys, values], 1)?)?;
        }
        gather_and_attend(&cache, &qkv[0], &self.groups, scoring)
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

fn group(mut views: Vec<View<'_>>, reach: &Reach, options: TensorOptions) -> Result<Vec<Group>> {
    views.sort_by_key(|view| (view.chunk.tokens.len(), view.keys.len()));
    let mut groups = Vec::new();
    let mut rest = &views[..];
    while let Some(shortest) = rest.first() {
        let fits = |&(count, view): &(usize, &View<'_>)| {
            view.chunk.tokens.len() == 1
                && view.keys.len() <= 2 * shortest.keys.len() + FREE_PADDING
                && count * view.keys.len() <= MAX_GATHERED
        };
        let (members, others) = rest.split_at((1..).zip(rest).take_while(fits).count().max(1));
        groups.push(Group::new(members, reach, options)?);
        rest = others;
    }
    Ok(groups)
}

impl Group {
    fn new(views: &[View<'_>], reach: &Reach, options: TensorOptions) -> Result<Self> {
        let longest = views.iter().map(|view| view.keys.len()).max().unwrap_or(0);
        let rows =
            views.iter().flat_map(|view| view.first_row..view.first_row + view.chunk.tokens.len());
        // Padding repeats a sequence's own last slot: an unwritten one could hold a NaN.
        let slots = views.iter().flat_map(|View { table, keys, .. }| {
            (keys.start..keys.start + longest)
                .map(|position| table.slot(position.min(keys.end - 1)))
        });
        let sees_all = |view: &View<'_>| {
            (view.chunk.tokens.len() == 1 || reach.group.is_none()) && view.keys.len() == longest
        };
        let is_plain = views.iter().all(sees_all) && reach.relative.is_none();
        Ok(Self {
            sequences: views.len() as i64,
            rows: options.indices(rows)?,
            slots: options.indices(slots)?,
            mask: (!is_plain).then(|| mask(views, longest, reach, options)).transpose()?,
        })
    }
}

/// What is added to the scores. Each view has so many keys, with its padding.
fn mask(
    views: &[View<'_>],
    longest: usize,
    reach: &Reach,
    options: TensorOptions,
) -> Result<Tensor> {
    // `position` gives one for each token, and each is then counted from its view's first key.
    let by_query = |position: &dyn Fn(&View<'_>, usize) -> usize| -> Result<Tensor> {
        let all = views.iter().flat_map(|view| {
            let own = (view.chunk.start..view.chunk.end())
                .map(|token| position(view, token) - view.keys.start);
            own.flat_map(|key| repeat_n(key, reach.sharing))
        });
        Ok(options.indices(all)?.f_view([views.len() as i64, 1, -1, 1])?)
    };
    let last_seen = by_query(&|view, token| {
        let image = view
            .chunk
            .own_images()
            .find(|image| reach.sees_images_whole && image.tokens.contains(&token));
        if reach.group.is_none() {
            view.keys.end - 1
        } else {
            image.map_or(token, |image| image.tokens.end - 1)
        }
    })?;
    let keys = options.indices(0..longest)?;
    let ahead = || -> Result<Tensor> { Ok(keys.f_sub(&by_query(&|_, token| token)?)?) };
    let mut hidden = keys.f_gt_tensor(&last_seen)?;
    if reach.window.before < longest {
        hidden = hidden.f_logical_or(&ahead()?.f_lt(-(reach.window.before as i64))?)?;
    }
    let mask = options.mask(&hidden)?;
    let Some((buckets, biases)) = &reach.relative else { return Ok(mask) };
    let far = buckets.reach() as i64;
    let buckets = options.indices(buckets.all().iter().map(|&bucket| bucket as usize))?;
    let buckets =
        buckets.f_take(&ahead()?.f_squeeze_dim(1)?.f_clamp(-far, far)?.f_add_scalar(far)?)?;
    Ok(biases.f_index(&[Some(buckets)])?.f_permute([0, 3, 1, 2])?.f_add(&mask)?.f_contiguous()?)
}

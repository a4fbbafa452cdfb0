//! An attention branch, up to its last product.

use berth_checkpoint::{Activation, spec::AttentionSpec};
use berth_kernels::{self as kernels, Cache, DistanceBias, Heads, spread_rows};

use super::{
    batch::{Access, Batch},
    products::Products,
};

pub fn run(
    products: &mut Products<'_>,
    spec: &AttentionSpec,
    batch: &Batch<'_>,
    group: usize,
    cache: &mut Cache<'_>,
) {
    let Products { model, runs, .. } = *products;
    let Access { spans, slots } =
        if spec.cross.is_some() { &batch.sources } else { &batch.groups[group] };
    let output = model.packed(spec.output);
    let query_width = output.inputs;
    let gate_width = if spec.is_gated { query_width } else { 0 };
    let width = model.shard.widths(&spec.qkv).sum();
    products.begin(&spec.qkv, Some(output), &|run, [results, _, _]| {
        for (row, heads) in (runs.bounds[run]..).zip(results.chunks_exact_mut(width)) {
            let (queries, rest) = heads.split_at_mut(query_width);
            let (gates, rest) = rest.split_at_mut(gate_width);
            let (keys, values) = rest.split_at_mut(rest.len() / 2);
            for (module, part) in spec.norms.into_iter().zip([&mut *queries, keys, values]) {
                runs.norm(&model.layers, run, module, part);
            }
            if let Some(rope) = spec.rope {
                for part in [&mut *queries, keys] {
                    kernels::rotate(model.isa, part, spec.head_size, batch.waves(rope, row));
                }
            }
            if let Some(growth) = spec.growth {
                kernels::scale(model.isa, queries, growth.at(batch.positions[row].index));
            }
            if spec.is_gated {
                model.activate_each(Activation::Sigmoid, gates);
            }
        }
        if spec.has_own_keys() {
            let results = &*results;
            let of = |row: usize| {
                let both = &results[row * width..][query_width + gate_width..width];
                both.split_at(both.len() / 2).into()
            };
            // SAFETY: no two rows of a batch have one slot, and nothing reads the cache now.
            unsafe { cache.store(&slots[runs.bounds[run]..runs.bounds[run + 1]], of) };
        }
    });
    let query_heads = query_width / spec.head_size;
    let heads = Heads {
        query_heads,
        scale: spec.scale as f32,
        before: spec.window.before,
        after: spec.window.after,
        soft_cap: spec.soft_cap.map(|cap| cap as f32),
        slopes: spec.slopes.as_ref().map(|all| &all[model.shard.index * query_heads..]),
        bias: spec.relative.as_ref().map(|relative| DistanceBias {
            table: &model.distance_biases[&relative.table],
            reach: relative.buckets.reach(),
        }),
        sinks: spec.sinks.map(|module| model.layers[module].values()),
    };
    kernels::attend(model.isa, heads, (products.results, width), cache, spans, products.inner);
    if !spec.is_gated && output.encoded_width() == 0 {
        return;
    }
    let buffers = [
        (&mut *products.results, width),
        (products.inner, query_width),
        (products.encoded, output.encoded_width()),
    ];
    spread_rows(&runs.bounds, buffers, &|_, [results, inner, encoded]| {
        for (mixed, heads) in inner.chunks_exact_mut(query_width).zip(results.chunks_exact(width)) {
            kernels::multiply_each(model.isa, mixed, &heads[query_width..][..gate_width]);
        }
        output.encode(inner, encoded)
    });
}

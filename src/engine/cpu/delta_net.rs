//! A Gated DeltaNet branch, up to its last product.

use berth_checkpoint::{Activation, spec::DeltaNetSpec};
use berth_kernels::{self as kernels, DeltaRule, States, spread_rows};

use super::{batch::Batch, products::Products};

pub fn run(
    products: &mut Products<'_>,
    spec: &DeltaNetSpec,
    batch: &Batch<'_>,
    states: States<'_>,
) {
    let Products { model, runs, .. } = *products;
    let output = model.packed(spec.output);
    products.begin(&spec.input, None, &|_, _| {});
    let [log_rates, rate_biases] = spec.decay.map(|module| model.layers[module].values());
    let rule = DeltaRule {
        key_heads: spec.key_heads / model.shard.count,
        value_heads: spec.value_heads / model.shard.count,
        key_size: spec.key_size,
        value_size: spec.value_size,
        convolution: model.layers[spec.convolution].values(),
        log_rates,
        rate_biases,
    };
    // SAFETY: a plan saves each state to a slot of its own.
    unsafe {
        kernels::recur(
            model.isa,
            &rule,
            products.results,
            states,
            &batch.recurrences,
            products.inner,
        )
    };
    let width = model.shard.widths(&spec.input).sum();
    let first_gate = model.shard.widths(&spec.input).take(3).sum();
    let buffers = [
        (&mut *products.results, width),
        (products.inner, output.inputs),
        (products.encoded, output.encoded_width()),
    ];
    spread_rows(&runs.bounds, buffers, &|run, [results, inner, encoded]| {
        runs.norm(&model.layers, run, Some(spec.norm), inner);
        for (row, parts) in
            inner.chunks_exact_mut(output.inputs).zip(results.chunks_exact_mut(width))
        {
            let gates = &mut parts[first_gate..][..output.inputs];
            model.activate_each(Activation::Silu, gates);
            kernels::multiply_each(model.isa, row, gates);
        }
        output.encode(inner, encoded);
    });
}

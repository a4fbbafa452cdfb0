//! A mixture of experts. Rows are grouped by expert, so a step reads only the experts that it uses,
//! and each of them once.

use berth_checkpoint::spec::{ExpertsSpec, MlpSpec, Routing};
use berth_kernels::{self as kernels, spread, spread_rows};
use parking_lot::Mutex;

use super::{layer::encoder, products::Products};

/// One of a row's experts.
#[derive(Clone, Copy, Default)]
struct Choice {
    row: usize,
    expert: usize,
    weight: f32,
}

/// Leaves the sums in `products.results`.
pub fn run(
    products: &mut Products<'_>,
    spec: &ExpertsSpec,
    stream: &mut [f32],
    mut scratch: &mut [f32],
) {
    let Products { model, runs, .. } = *products;
    let hidden = model.spec.hidden();
    let mut choices = route(products, spec);
    if spec.norm.is_some() {
        let buffers = [(stream, hidden), (products.normed, hidden)];
        spread_rows(&runs.bounds, buffers, &|run, [stream, normed]| {
            normed.copy_from_slice(stream);
            runs.norm(&model.layers, run, spec.norm, normed);
        });
    }

    choices.sort_by_key(|choice| choice.expert);
    let groups = Vec::from_iter(choices.chunk_by(|a, b| a.expert == b.expert));
    let own_runs = Vec::from_iter(
        groups.iter().map(|group| runs.of_some(group.iter().map(|choice| choice.row))),
    );
    let experts =
        Vec::from_iter(own_runs.iter().map(|runs| {
            Mutex::new(Products::new(model, runs, model.widths.of_expert, &mut scratch))
        }));
    let normed = &*products.normed;
    spread(groups.len(), &|indices| {
        for index in indices {
            let group = groups[index];
            apply(&mut experts[index].lock(), &spec.experts[group[0].expert], group, normed);
        }
    });

    // Each row adds up its experts in their own order, whatever rows are beside it.
    let experts = Vec::from_iter(experts.into_iter().map(Mutex::into_inner));
    let mut terms = Vec::with_capacity(choices.len());
    for (group, expert) in groups.iter().zip(&experts) {
        terms.extend(group.iter().zip(expert.results.chunks_exact(hidden)));
    }
    terms.sort_by_key(|(choice, _)| choice.row);
    spread_rows(&runs.bounds, [(products.results, hidden)], &|run, [sums]| {
        sums.fill(0.0);
        let by_row = terms[runs.bounds[run] * spec.chosen..].chunks_exact(spec.chosen);
        for (sum, terms) in sums.chunks_exact_mut(hidden).zip(by_row) {
            for (choice, result) in terms {
                kernels::add_scaled(model.isa, sum, result, choice.weight);
            }
        }
    });
}

/// Every row's choices, in the order of the rows.
fn route(products: &mut Products<'_>, spec: &ExpertsSpec) -> Vec<Choice> {
    let Products { model, runs, .. } = *products;
    let gains = spec.gains.map(|module| model.layers[module].values());
    let all = Mutex::new(vec![Choice::default(); runs.rows() * spec.chosen]);
    products.begin(&spec.router, None, &|run, [scores, _, _]| {
        kernels::scale(model.isa, scores, spec.router_scale as f32);
        let mut ranked = Vec::new();
        for (row, scores) in (runs.bounds[run]..).zip(scores.chunks_exact(spec.experts.len())) {
            ranked.clear();
            ranked.extend(scores.iter().enumerate().map(|(expert, &weight)| Choice {
                row,
                expert,
                weight,
            }));
            let chosen = choose(&mut ranked, spec);
            for choice in chosen.iter_mut() {
                choice.weight *= gains.map_or(1.0, |gains| gains[choice.expert]);
            }
            all.lock()[row * spec.chosen..][..spec.chosen].copy_from_slice(chosen);
        }
    });
    all.into_inner()
}

/// The best of one row's experts, with weights in place of their scores.
fn choose<'a>(all: &'a mut [Choice], spec: &ExpertsSpec) -> &'a mut [Choice] {
    all.select_nth_unstable_by(spec.chosen - 1, |a, b| {
        b.weight.total_cmp(&a.weight).then(a.expert.cmp(&b.expert))
    });
    let rivals = if spec.routing == Routing::SoftmaxOfAll { all.len() } else { spec.chosen };
    let best = all[..spec.chosen].iter().map(|choice| choice.weight).fold(f32::MIN, f32::max);
    let total: f32 = all[..rivals].iter().map(|choice| (choice.weight - best).exp()).sum();
    let chosen = &mut all[..spec.chosen];
    for Choice { weight, .. } in chosen.iter_mut() {
        *weight = match spec.routing {
            Routing::Sigmoid => 1.0 / (1.0 + (-*weight).exp()),
            Routing::SoftmaxOfAll | Routing::SoftmaxOfChosen => (*weight - best).exp() / total,
        };
    }
    chosen
}

/// Runs one expert on its rows of `normed`.
fn apply(products: &mut Products<'_>, expert: &MlpSpec, group: &[Choice], normed: &[f32]) {
    let first = encoder(&products.model.layers, &expert.input);
    let own = &mut products.normed[..group.len() * first.inputs];
    for (row, choice) in own.chunks_exact_mut(first.inputs).zip(group) {
        row.copy_from_slice(&normed[choice.row * first.inputs..][..first.inputs]);
    }
    first.encode(own, products.encoded);
    products.mlp(expert, &[]);
    products.end(expert.output);
    products.finish(expert.output);
}

//! One pass through the branches of any spec.

use std::ops::Range;

use berth_checkpoint::{
    ModuleId,
    spec::{Body, Branch, Stack},
};
use berth_core::cache::Place;
use berth_kernels::{self as kernels, Cache, Float, States, spread_rows};
use tch::Tensor;

use super::{
    attention, batch::Batch, delta_net, experts, layer::encoder, model::Model, products::Products,
};
use crate::{all_reduce::AllReduce, options::Result, transfer::floats};

/// What a pass goes through.
pub struct Part<'a> {
    pub stack: &'a Stack,
    pub branches: Range<usize>,
    pub all_reduce: &'a AllReduce,
}

/// What the branches keep of earlier tokens.
pub struct Caches<'a> {
    pub float: Float,
    /// By layer. An encoder has none, since its layers all use one part.
    pub places: &'a [Place],
    pub parts: Vec<&'a mut [u8]>,
    pub states: &'a mut [f32],
}

pub struct Pass<'a> {
    products: Products<'a>,
    batch: &'a Batch<'a>,
    /// The residual stream.
    stream: &'a mut [f32],
    /// A result that waits for its parallel branch.
    held: &'a mut [f32],
    for_experts: &'a mut [f32],
}

/// A branch whose results have yet to join the stream.
#[derive(Clone, Copy)]
struct Ended<'a> {
    branch: &'a Branch,
    /// Its last module, if that has yet to add its adapter and its bias.
    unfinished: Option<ModuleId>,
}

impl<'a> Pass<'a> {
    pub fn new(
        model: &'a Model,
        batch: &'a Batch<'a>,
        stream: &'a mut [f32],
        mut scratch: &'a mut [f32],
    ) -> Self {
        let products = Products::new(model, &batch.runs, model.widths.products, &mut scratch);
        let (held, for_experts) = scratch.split_at_mut(model.widths.held * batch.runs.rows());
        Self { products, batch, stream, held, for_experts }
    }

    /// `shards` is for a model that is split.
    pub fn run(
        mut self,
        branches: Range<usize>,
        block_inputs: &[f32],
        caches: &mut Caches<'_>,
        shards: Option<&AllReduce>,
    ) -> Result<()> {
        let mut ended = None;
        for (branch, place) in
            self.batch.stack.branches_with_places().take(branches.end).skip(branches.start)
        {
            self.join(ended, Some(branch));
            let mut unfinished = self.compute(&branch.body, place, block_inputs, caches);
            if let Some(module) = unfinished {
                self.products.end(module);
            }
            // Shards finish their results before they add them up.
            if let Some(all_reduce) = shards {
                if let Some(module) = unfinished.take() {
                    self.products.finish(module);
                }
                let own = &mut self.products.results[..self.stream.len()];
                let sum = all_reduce.sum(Some(Tensor::f_from_slice(own)?), tch::Device::Cpu)?;
                own.copy_from_slice(floats(&sum)?);
            }
            ended = Some(Ended { branch, unfinished });
        }
        self.join(ended, None);
        Ok(())
    }

    /// Gives the last module, if that has yet to multiply.
    fn compute(
        &mut self,
        body: &Body,
        place: usize,
        block_inputs: &[f32],
        caches: &mut Caches<'_>,
    ) -> Option<ModuleId> {
        let Self { products, batch, .. } = self;
        let model = products.model;
        match body {
            Body::Attention(spec) => {
                let Place { group, part } = caches.places.get(place).copied().unwrap_or_default();
                let heads = spec.kv_heads / model.shard.count;
                let mut cache = Cache::new(caches.float, heads, spec.head_size, caches.parts[part]);
                attention::run(products, spec, batch, group, &mut cache);
                Some(spec.output)
            }
            Body::DeltaNet(spec) => {
                let [width, offset] =
                    [model.state_size, place].map(|size| size / model.shard.count);
                delta_net::run(products, spec, batch, States { all: caches.states, width, offset });
                Some(spec.output)
            }
            Body::Mlp(spec) => {
                products.mlp(spec, block_inputs);
                Some(spec.output)
            }
            Body::Experts(spec) => {
                experts::run(products, spec, self.stream, self.for_experts);
                None
            }
        }
    }

    /// Ends one branch and starts the next, in one visit to each row.
    fn join(&mut self, ended: Option<Ended<'_>>, next: Option<&Branch>) {
        let Products { model, runs, .. } = self.products;
        let hidden = self.batch.stack.hidden;
        let unfinished = ended.and_then(|ended| ended.unfinished);
        let first = next.map(|next| encoder(&model.layers, next.body.input()));
        let buffers = [
            (&mut *self.stream, hidden),
            (self.held, model.widths.held.min(hidden)),
            (self.products.normed, hidden),
            (self.products.results, hidden),
            (self.products.inner, unfinished.map_or(0, |module| model.packed(module).inputs)),
            (self.products.encoded, first.map_or(0, |first| first.encoded_width())),
        ];
        spread_rows(&runs.bounds, buffers, &|run, buffers| {
            let [stream, held, normed, results, inner, encoded] = buffers;
            let norm = |module, rows: &mut [f32]| runs.norm(&model.layers, run, module, rows);
            if let Some(module) = unfinished {
                model.layers[module].finish(runs.change(run, module), inner, results, hidden);
            }
            if let Some(Ended { branch, .. }) = ended {
                norm(branch.norms.output, results);
                if next.is_some_and(|next| next.is_parallel) {
                    held.copy_from_slice(results);
                } else {
                    if branch.is_parallel {
                        kernels::add(model.isa, results, held);
                        norm(branch.norms.both, results);
                    }
                    let scale = branch.scale.unwrap_or(1.0) as f32;
                    kernels::add_scaled(model.isa, stream, results, scale);
                    norm(branch.norms.sum, stream);
                    if let Some(gain) = branch.gain {
                        kernels::scale(model.isa, stream, model.layers[gain].values()[0]);
                    }
                }
            }
            if let Some((next, first)) = next.zip(first) {
                normed.copy_from_slice(stream);
                norm(next.norms.input, normed);
                first.encode(normed, encoded);
            }
        });
    }
}

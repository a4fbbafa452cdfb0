//! One pass through the blocks of any spec. Between two products, each row is visited once: for the
//! adapter, the bias, the activation or the residual, the norms, and the next product's rounding.

use berth_checkpoint::{
    ModuleId, Projection,
    spec::{AttentionSpec, BlockSpec, MlpSpec, Norms},
};
use berth_core::cache::Place;
use berth_kernels::{self as kernels, Cache, Float, Heads, Packed, spread_rows};

use super::{
    batch::{Access, Batch},
    model::Model,
};
use crate::options::Result;

/// The floats of a cache line.
const LINE: usize = 16;
/// The most modules of a projection.
const MOST_PARTS: usize = 3;

/// Adds the other shards' parts of a result to it.
pub type Reduce<'a> = &'a dyn Fn(&mut [f32]) -> Result<()>;

/// The blocks' keys and values.
pub struct Caches<'a> {
    pub float: Float,
    /// By block. An encoder has none, since its blocks all use one part.
    pub places: &'a [Place],
    pub parts: Vec<&'a mut [u8]>,
}

/// The widths of the buffers of a [`Pass`], in its order.
#[derive(Clone, Copy)]
pub struct Widths([usize; 4]);

impl Widths {
    pub fn of(model: &Model) -> Self {
        let hidden = model.spec.hidden();
        let mut inner = 0;
        let mut encoded = 0;
        let mut results = hidden;
        for BlockSpec { attention, mlp, .. } in &model.spec.blocks {
            for (input, output) in [(&attention.qkv, attention.output), (&mlp.input, mlp.output)] {
                let output = packed(model, output);
                inner = inner.max(output.inputs);
                encoded = encoded.max(output.encoded_width());
                encoded = encoded.max(packed(model, input.modules[0]).encoded_width());
                results = results.max(model.shard.widths(input).sum());
            }
        }
        Self([hidden, inner, encoded, results].map(|width| width.next_multiple_of(LINE)))
    }

    /// The floats of scratch that each row needs.
    pub fn total(self) -> usize {
        self.0.iter().sum()
    }
}

fn packed(model: &Model, module: ModuleId) -> &Packed {
    model.layers[module].packed.as_deref().expect("a block's linear layers are packed")
}

pub struct Pass<'a> {
    model: &'a Model,
    batch: &'a Batch<'a>,
    /// The residual stream.
    stream: &'a mut [f32],
    /// What a branch's first product takes.
    normed: &'a mut [f32],
    /// What its second takes.
    inner: &'a mut [f32],
    /// Either of those, as the next product wants it.
    encoded: &'a mut [f32],
    /// What the last product gave.
    results: &'a mut [f32],
}

impl<'a> Pass<'a> {
    pub fn new(
        model: &'a Model,
        batch: &'a Batch<'a>,
        stream: &'a mut [f32],
        widths: Widths,
        mut scratch: &'a mut [f32],
    ) -> Self {
        let take = |width| scratch.split_off_mut(..width * batch.runs.rows()).unwrap_or_default();
        let [normed, inner, encoded, results] = widths.0.map(take);
        Self { model, batch, stream, normed, inner, encoded, results }
    }

    pub fn run(mut self, caches: &mut Caches<'_>, reduce: Option<Reduce<'_>>) -> Result<()> {
        let blocks = &self.model.spec.blocks;
        let attention_of = |block: &'a BlockSpec| (&block.attention_norms, &block.attention.qkv);
        self.join(None, blocks.first().map(attention_of));
        for (index, block) in blocks.iter().enumerate() {
            let BlockSpec { attention, attention_norms, mlp, mlp_norms } = block;
            let Place { group, part } = caches.places.get(index).copied().unwrap_or_default();
            let heads = attention.kv_heads / self.model.shard.count;
            let mut cache =
                Cache::new(caches.float, heads, attention.head_size, caches.parts[part]);
            self.attention(attention, group, &mut cache);
            let ended = self.end(attention.output, attention_norms, reduce)?;
            self.join(Some(ended), Some((mlp_norms, &mlp.input)));
            self.mlp(mlp);
            let ended = self.end(mlp.output, mlp_norms, reduce)?;
            self.join(Some(ended), blocks.get(index + 1).map(attention_of));
        }
        Ok(())
    }

    /// Ends one branch, and starts the next.
    fn join(&mut self, ended: Option<Ended<'_>>, next: Option<(&Norms, &Projection)>) {
        let Self { model, batch: Batch { runs, .. }, .. } = *self;
        let hidden = model.spec.hidden();
        let unfinished = ended.and_then(|ended| ended.unfinished);
        let next = next.map(|(norms, input)| (norms.input, packed(model, input.modules[0])));
        let buffers = [
            (&mut *self.stream, hidden),
            (self.normed, hidden),
            (self.results, hidden),
            (self.inner, unfinished.map_or(0, |module| packed(model, module).inputs)),
            (self.encoded, next.map_or(0, |(_, first)| first.encoded_width())),
        ];
        spread_rows(&runs.bounds, buffers, &|run, [stream, normed, results, inner, encoded]| {
            let norm = |module: Option<ModuleId>, rows: &mut [f32]| {
                if let Some(module) = module {
                    model.layers[module].norm(runs.change(run, module), rows);
                }
            };
            if let Some(module) = unfinished {
                model.layers[module].finish(runs.change(run, module), inner, results, hidden);
            }
            if let Some(Ended { norms, .. }) = ended {
                norm(norms.output, results);
                kernels::add(model.isa, stream, results);
                norm(norms.sum, stream);
            }
            if let Some((module, first)) = next {
                normed.copy_from_slice(stream);
                norm(module, normed);
                first.encode(normed, encoded);
            }
        });
    }

    /// A branch's last product. Shards finish theirs before they add them up.
    fn end<'b>(
        &mut self,
        module: ModuleId,
        norms: &'b Norms,
        reduce: Option<Reduce<'_>>,
    ) -> Result<Ended<'b>> {
        let Self { model, batch: Batch { runs, .. }, .. } = *self;
        let matrix @ &Packed { inputs, outputs, .. } = packed(model, module);
        let inner = &mut self.inner[..runs.rows() * inputs];
        let results = &mut self.results[..runs.rows() * outputs];
        kernels::multiply(&[matrix], inner, self.encoded, results, outputs);
        let Some(reduce) = reduce else { return Ok(Ended { unfinished: Some(module), norms }) };
        spread_rows(&runs.bounds, [(inner, inputs), (results, outputs)], &|run, [x, y]| {
            model.layers[module].finish(runs.change(run, module), x, y, outputs);
        });
        reduce(results)?;
        Ok(Ended { unfinished: None, norms })
    }

    /// A branch's first product, with its parts side by side. `then` is given each run's index and
    /// finished results, and its rows of the two buffers that `output` will multiply.
    fn begin(
        &mut self,
        input: &Projection,
        output: &Packed,
        then: &(dyn Fn(usize, [&mut [f32]; 3]) + Sync),
    ) {
        let Self { model, batch: Batch { runs, .. }, .. } = *self;
        let hidden = model.spec.hidden();
        let width = model.shard.widths(input).sum();
        let matrices: [_; MOST_PARTS] = std::array::from_fn(|part| {
            packed(model, input.modules[part.min(input.modules.len() - 1)])
        });
        let matrices = &matrices[..input.modules.len()];
        let normed = &mut self.normed[..runs.rows() * hidden];
        kernels::multiply(matrices, normed, self.encoded, self.results, width);
        let buffers = [
            (normed, hidden),
            (self.results, width),
            (self.inner, output.inputs),
            (self.encoded, output.encoded_width()),
        ];
        spread_rows(&runs.bounds, buffers, &|run, [normed, results, inner, encoded]| {
            let mut start = 0;
            for (&module, matrix) in input.modules.iter().zip(matrices) {
                let change = runs.change(run, module);
                model.layers[module].finish(change, normed, &mut results[start..], width);
                start += matrix.outputs;
            }
            then(run, [results, inner, encoded]);
        });
    }

    fn attention(&mut self, spec: &AttentionSpec, group: usize, cache: &mut Cache<'_>) {
        let Self { model, batch, .. } = *self;
        let runs = &batch.runs;
        let Access { spans, slots } = &batch.groups[group];
        let output = packed(model, spec.output);
        let query_width = output.inputs;
        let key_width = spec.kv_heads / model.shard.count * spec.head_size;
        let width = query_width + 2 * key_width;
        self.begin(&spec.qkv, output, &|run, [results, _, _]| {
            for (row, heads) in (runs.bounds[run]..).zip(results.chunks_exact_mut(width)) {
                let (turned, values) = heads.split_at_mut(query_width + key_width);
                if let Some(modules) = spec.qk_norms {
                    let parts: [_; 2] = turned.split_at_mut(query_width).into();
                    for (module, part) in modules.into_iter().zip(parts) {
                        model.layers[module].norm(runs.change(run, module), part);
                    }
                }
                if let Some(rope) = spec.rope {
                    kernels::rotate(model.isa, turned, spec.head_size, batch.waves(rope, row));
                }
                // SAFETY: no two rows of a batch have one slot, and nothing reads the cache now.
                unsafe { cache.store(slots[row], &turned[query_width..], values) };
            }
        });
        let heads = Heads {
            query_heads: query_width / spec.head_size,
            scale: spec.scale as f32,
            before: spec.window.before,
            after: spec.window.after,
        };
        kernels::attend(model.isa, heads, (self.results, width), cache, spans, self.inner);
        if let encoded_width @ 1.. = output.encoded_width() {
            let buffers = [(&mut *self.inner, query_width), (self.encoded, encoded_width)];
            spread_rows(&runs.bounds, buffers, &|_, [inner, encoded]| {
                output.encode(inner, encoded)
            });
        }
    }

    fn mlp(&mut self, spec: &MlpSpec) {
        let Self { model, batch: Batch { runs, .. }, .. } = *self;
        let output = packed(model, spec.output);
        let width = output.inputs;
        let encoded_width = output.encoded_width();
        self.begin(&spec.input, output, &|run, [results, inner, encoded]| {
            let needs_floats = encoded_width == 0 || runs.change(run, spec.output).is_some();
            for (row, parts) in
                results.chunks_exact_mut(spec.input.widths.len() * width).enumerate()
            {
                let (gates, values) = parts.split_at_mut(width);
                model.activate_each(spec.activation, gates);
                kernels::multiply_each(model.isa, gates, values);
                output.encode(gates, &mut encoded[row * encoded_width..]);
                if needs_floats {
                    inner[row * width..][..width].copy_from_slice(gates);
                }
            }
        });
    }
}

/// A branch whose results have yet to join the stream.
#[derive(Clone, Copy)]
struct Ended<'a> {
    /// Its last module, if that has yet to add its adapter and its bias.
    unfinished: Option<ModuleId>,
    norms: &'a Norms,
}

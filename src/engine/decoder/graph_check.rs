//! Holds each graph to the plain pass. A graph's rows are the first tokens of one text, each as a
//! chunk of its own, so one plain pass over that text has the answer for every bucket.

use berth_checkpoint::Shape;
use berth_core::{
    cache::{BLOCK_TOKENS, Table},
    plan::{BASE, Chunk},
};
use tch::{Kind, Tensor};

use super::{fused::Fused, graphs::Graphs, pass::Cached};
use crate::{
    Fault,
    all_reduce::AllReduce,
    cuda::{
        layout::Batch,
        toolkit::{difference, random, require_close},
    },
    kv_cache::KvCache,
    lora::LayerAdapter,
    options::Result,
    pass::Embedded,
    rotation::Position,
    weights::Weights,
};

/// No real adapter gets this far.
const TRIAL_ADAPTER: u64 = u64::MAX;
const TRIAL_RANK: usize = 4;

pub fn check(
    graphs: &Graphs,
    fused: &Fused,
    weights: &mut Weights,
    cache: &mut KvCache,
) -> Result<()> {
    let changes = trial_adapter(weights)?;
    weights.adapters.insert(TRIAL_ADAPTER, changes);
    let outcome = [BASE, TRIAL_ADAPTER]
        .into_iter()
        .try_for_each(|adapter| check_with(adapter, graphs, fused, weights, cache));
    weights.uninstall(TRIAL_ADAPTER);
    fused.blocks.forget(TRIAL_ADAPTER);
    outcome
}

/// It changes each linear layer's output by about a third of its input's size.
fn trial_adapter(weights: &Weights) -> Result<Vec<Option<LayerAdapter>>> {
    let change = |shape: Shape| {
        let Shape::Linear { inputs, outputs, .. } = shape else { return Ok(None) };
        let scale = 0.3 / ((inputs * TRIAL_RANK) as f64).sqrt();
        let a = random(&[TRIAL_RANK, inputs], weights.options)?.0.f_mul_scalar(scale)?;
        let (b, _) = random(&[TRIAL_RANK, outputs], weights.options)?;
        Ok(Some(LayerAdapter {
            outputs: outputs as i64,
            low_rank: Some((a, b)),
            ..LayerAdapter::default()
        }))
    };
    weights.layers.iter().map(|layer| change(layer.shape)).collect()
}

fn check_with(
    adapter: u64,
    graphs: &Graphs,
    fused: &Fused,
    weights: &Weights,
    cache: &mut KvCache,
) -> Result<()> {
    let length = graphs.all.last().map_or(0, |bucket| bucket.extent.rows);
    let blocks = length.div_ceil(BLOCK_TOKENS);
    let groups = cache.layout.groups.len();
    let table = |group: usize| Table::new(group * blocks..(group + 1) * blocks);
    let chunk = |start, count| Chunk {
        adapter,
        start,
        tokens: vec![0; count],
        tables: (0..groups).map(table).collect(),
        ..Chunk::default()
    };
    let positions = Vec::from_iter((0..length).map(|index| Position::new(index, 0)));
    let (x, _) = random(&[length, weights.spec.hidden()], weights.options)?;

    let whole = [chunk(0, length)];
    cache.make_room(&whole)?;
    let segments = weights.segments([(adapter, length)].into_iter())?;
    let alone = AllReduce::default();
    let plain = Cached {
        weights,
        cache,
        chunks: &whole,
        segments: &segments,
        positions: &positions,
        all_reduce: &alone,
    };
    let embedded = Embedded { x: x.f_mul_scalar(1.0)?, block_inputs: None };
    let wanted =
        plain.run(embedded, 0..weights.spec.stack.branches.len())?.f_to_kind(Kind::Float)?;

    // Rounding builds up over a deep model.
    let tolerance = match weights.options.kind {
        Kind::BFloat16 => 0.25,
        Kind::Half => 0.05,
        _ => 2e-3,
    };
    let chunks = Vec::from_iter((0..length).map(|start| chunk(start, 1)));
    for bucket in graphs.all.iter().filter(|bucket| (bucket.extent.tiles > 0) == (adapter != BASE))
    {
        let rows = bucket.extent.rows;
        let first = |all: &Tensor| all.f_narrow(0, 0, rows as i64);
        for part in &cache.parts {
            _ = part.f_narrow(0, 0, (groups * blocks * BLOCK_TOKENS) as i64)?.f_zero_()?;
        }
        let adapted =
            fused.blocks.adapted(weights, &weights.segments([(adapter, rows)].into_iter())?)?;
        let adapted =
            adapted.ok_or_else(|| Fault::Rejected("the kernels take no adapter".into()))?;
        let batch = Batch {
            positions: &positions[..rows],
            ropes: &weights.spec.stack.ropes,
            chunks: &chunks[..rows],
            adapted,
        };
        batch.write(bucket.extent).send_to(&graphs.words)?;
        // SAFETY: the step has just been written, and the cache has made room for it.
        let actual = unsafe { graphs.run(bucket, &first(&x)?) }?;
        let error = difference(&actual, &first(&wanted)?)?;
        tracing::debug!(rows, has_adapter = adapter != BASE, error, "checked a graph");
        require_close(&format!("the graph for {rows} rows"), error, tolerance)?;
    }
    Ok(())
}

//! A model's modules and adapters, and the single operations that come before and after its blocks.

use std::{collections::HashMap, sync::Arc};

use berth_checkpoint::{Activation, ModuleId, Shard, spec::ModelSpec};
use berth_kernels::{self as kernels, Isa, Packed, spread_rows};
use tch::{Kind, Tensor};

use super::{
    layer::{Change, Layer},
    widths::Widths,
};
use crate::{
    lora::LayerAdapter,
    options::Result,
    transfer::{floats, floats_mut},
};

/// The most rows in a task between two products. They share each read of an adapter's weights.
const ROWS_OF_A_RUN: usize = 6;

pub struct Model {
    pub(super) isa: Isa,
    pub(super) spec: Arc<ModelSpec>,
    pub(super) shard: Shard,
    pub(super) layers: Vec<Layer>,
    pub(super) widths: Widths,
    /// Of all the shards together.
    pub(super) state_size: usize,
    /// By their table, as the kernels want them for this shard's heads.
    pub(super) distance_biases: HashMap<ModuleId, Vec<f32>>,
    adapters: HashMap<u64, Vec<Option<Change>>>,
}

/// A batch's rows, in short runs that each have one adapter.
pub(super) struct Runs<'a> {
    pub bounds: Vec<usize>,
    changes: Vec<&'a [Option<Change>]>,
}

impl Runs<'_> {
    pub fn change(&self, run: usize, module: ModuleId) -> Option<&Change> {
        self.changes[run].get(module)?.as_ref()
    }

    pub fn rows(&self) -> usize {
        self.bounds[self.changes.len()]
    }

    /// In place, over some rows of one run.
    pub fn norm(&self, model: &Model, run: usize, module: Option<ModuleId>, rows: &mut [f32]) {
        if let Some(module) = module {
            model.layers[module].norm(self.change(run, module), rows);
        }
    }

    /// Those that these rows would have by themselves.
    pub fn of_some(&self, rows: impl Iterator<Item = usize>) -> Self {
        let mut runs = Self { bounds: vec![0], changes: Vec::new() };
        for (index, row) in rows.enumerate() {
            let changes = self.changes[self.bounds.partition_point(|&bound| bound <= row) - 1];
            let is_alike = runs.changes.last().is_some_and(|last| std::ptr::eq(*last, changes));
            if is_alike && index - runs.bounds[runs.changes.len() - 1] < ROWS_OF_A_RUN {
                runs.bounds.pop();
            } else {
                runs.changes.push(changes);
            }
            runs.bounds.push(index + 1);
        }
        runs
    }
}

impl Model {
    pub fn new(
        isa: Isa,
        spec: Arc<ModelSpec>,
        shard: Shard,
        layers: &[crate::layer::Layer],
    ) -> Result<Self> {
        let layers = layers.iter().map(|layer| Layer::new(isa, layer));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let widths = Widths::of(&spec, &layers);
        let state_size = spec.state_size();
        let mut distance_biases = HashMap::new();
        for attention in spec.stacks().flat_map(|stack| stack.attentions()) {
            let Some(relative) = &attention.relative else { continue };
            let table = layers[relative.table].values();
            let own = attention.heads / shard.count;
            let of_head = |head: usize| {
                let bias = move |&bucket: &u32| table[bucket as usize * attention.heads + head];
                relative.buckets.all().iter().map(bias).map(|bias| bias / attention.scale as f32)
            };
            let heads = shard.index * own..(shard.index + 1) * own;
            distance_biases
                .entry(relative.table)
                .or_insert_with(|| heads.flat_map(of_head).collect());
        }
        Ok(Self {
            isa,
            spec,
            shard,
            layers,
            widths,
            state_size,
            distance_biases,
            adapters: HashMap::new(),
        })
    }

    pub(super) fn packed(&self, module: ModuleId) -> &Packed {
        self.layers[module].matrix()
    }

    pub fn install(&mut self, id: u64, module: ModuleId, adapter: &LayerAdapter) -> Result<()> {
        let none = || self.layers.iter().map(|_| None).collect();
        self.adapters.entry(id).or_insert_with(none)[module] = Some(Change::new(adapter)?);
        Ok(())
    }

    pub fn uninstall(&mut self, id: u64) {
        self.adapters.remove(&id);
    }

    /// Given the adapter and the number of rows of each sequence.
    pub(super) fn runs(&self, sequences: &[(u64, usize)]) -> Runs<'_> {
        let mut runs = Runs { bounds: vec![0], changes: Vec::new() };
        for segment in sequences.chunk_by(|a, b| a.0 == b.0) {
            let changes = self.adapters.get(&segment[0].0).map_or(&[][..], Vec::as_slice);
            let start = runs.rows();
            let end = start + segment.iter().map(|(_, rows)| rows).sum::<usize>();
            for first in (start..end).step_by(ROWS_OF_A_RUN) {
                runs.bounds.push(end.min(first + ROWS_OF_A_RUN));
                runs.changes.push(changes);
            }
        }
        runs
    }

    pub fn norm(&self, module: ModuleId, x: &Tensor, sequences: &[(u64, usize)]) -> Result<Tensor> {
        let layer = &self.layers[module];
        let runs = self.runs(sequences);
        let mut y = copy(x)?;
        let width = x.numel() / runs.rows().max(1);
        spread_rows(&runs.bounds, [(floats_mut(&mut y)?, width)], &|run, [rows]| {
            layer.norm(runs.change(run, module), rows);
        });
        Ok(y)
    }

    /// Where adapters have resized the outputs, each row is filled up with minus infinity.
    pub fn linear(
        &self,
        module: ModuleId,
        x: &Tensor,
        sequences: &[(u64, usize)],
    ) -> Result<Tensor> {
        let layer = &self.layers[module];
        let (inputs, usual) = layer.shape.sides();
        let runs = self.runs(sequences);
        let changes = (0..runs.changes.len()).map(|run| runs.change(run, module));
        let width = changes.clone().flatten().map(|change| change.outputs).fold(usual, usize::max);
        let x = x.f_contiguous()?;
        let x = floats(&x)?;
        let mut y = empty([runs.rows(), width])?;
        let outputs = floats_mut(&mut y)?;
        let is_replaced = changes.clone().all(|change| change.is_some_and(Change::replaces_weight));
        match &layer.packed {
            _ if is_replaced => {}
            Some(packed) => {
                let mut encoded = empty([runs.rows(), packed.encoded_width()])?;
                let encoded = floats_mut(&mut encoded)?;
                packed.encode(x, encoded);
                kernels::multiply(&[packed], x, encoded, outputs, width);
            }
            None => outputs.fill(0.0),
        }
        spread_rows(&runs.bounds, [(outputs, width)], &|run, [y]| {
            let change = runs.change(run, module);
            layer.finish(
                change,
                &x[runs.bounds[run] * inputs..runs.bounds[run + 1] * inputs],
                y,
                width,
            );
            for row in y.chunks_exact_mut(width) {
                row[change.map_or(usual, |change| change.outputs)..].fill(f32::NEG_INFINITY);
            }
        });
        Ok(y)
    }

    /// In place.
    pub fn activate(&self, x: Tensor, activation: Activation) -> Result<Tensor> {
        let mut x = x.f_contiguous()?;
        self.activate_each(activation, floats_mut(&mut x)?);
        Ok(x)
    }

    /// In place.
    pub fn soft_cap(&self, mut logits: Tensor, cap: f64) -> Result<Tensor> {
        kernels::soft_cap(self.isa, floats_mut(&mut logits)?, cap as f32);
        Ok(logits)
    }

    pub(super) fn activate_each(&self, activation: Activation, values: &mut [f32]) {
        let activation = match activation {
            Activation::Identity => return,
            Activation::Gelu => kernels::Activation::Gelu,
            Activation::GeluTanh => kernels::Activation::GeluTanh,
            Activation::QuickGelu => {
                let slope = Activation::QUICK_GELU_SLOPE as f32;
                kernels::scale(self.isa, values, slope);
                kernels::activate(self.isa, kernels::Activation::Silu, values);
                return kernels::scale(self.isa, values, 1.0 / slope);
            }
            Activation::Relu => kernels::Activation::Relu,
            Activation::Sigmoid => kernels::Activation::Sigmoid,
            Activation::Silu => kernels::Activation::Silu,
            Activation::Tanh => kernels::Activation::Tanh,
        };
        kernels::activate(self.isa, activation, values);
    }
}

/// libtorch's memory is charged to the ledger.
pub(super) fn empty<const RANK: usize>(shape: [usize; RANK]) -> Result<Tensor> {
    Ok(Tensor::f_empty(shape.map(|size| size as i64), (Kind::Float, tch::Device::Cpu))?)
}

fn copy(x: &Tensor) -> Result<Tensor> {
    let mut y = Tensor::f_empty(x.size(), (Kind::Float, tch::Device::Cpu))?;
    y.f_copy_(x)?;
    Ok(y)
}

//! A model's modules and adapters, and the single operations that come before and after its blocks.

use std::{collections::HashMap, sync::Arc};

use berth_checkpoint::{Activation, ModuleId, Shard, spec::ModelSpec};
use berth_kernels::{self as kernels, Isa, Packed, spread_rows};
use tch::{Kind, Tensor};

use super::{
    layer::{Change, Layer},
    runs::Runs,
    widths::Widths,
};
use crate::{
    lora::LayerAdapter,
    options::Result,
    transfer::{floats, floats_mut},
};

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
        Runs::new(sequences, |adapter| self.adapters.get(&adapter).map_or(&[], Vec::as_slice))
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
        let changes = (0..runs.bounds.len() - 1).map(|run| runs.change(run, module));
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

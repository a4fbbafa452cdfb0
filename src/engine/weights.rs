//! A checkpoint on one device, with the adapters that change it.

use std::{collections::HashMap, sync::Arc};

use berth_checkpoint::{Change, ModuleId, Part, Shard, Stored, spec::ModelSpec};
use berth_core::{device::Device, plan::BASE};
use tch::Tensor;

use crate::{
    DeviceSlot, Fault,
    all_reduce::AllReduce,
    device,
    layer::Layer,
    lora::LayerAdapter,
    matrix::Matrix,
    options::{Result, TensorOptions, kind_of},
    precision::Precision,
    segments::{Segment, Segments},
    shim, shim_gpu,
    stacks::Stacks,
};

/// A pass whose tokens times weights come to less than this runs on one thread.
const SMALL_PASS: usize = 1 << 23;

/// Some of what one adapter does, by module.
pub type Changes = Arc<[(ModuleId, Change)]>;

/// A model that takes adapters.
pub trait Adaptable {
    fn install(&mut self, id: u64, changes: &Changes) -> Result<(), Fault>;

    fn uninstall(&mut self, id: u64);
}

pub struct Weights {
    pub(crate) spec: Arc<ModelSpec>,
    pub(super) options: TensorOptions,
    /// By module, as each adapter's changes are.
    pub(super) layers: Vec<Layer>,
    pub(crate) adapters: HashMap<u64, Vec<Option<LayerAdapter>>>,
    stacks: Stacks,
    pub(crate) shard: Shard,
    device: Device,
    threads: usize,
    count: usize,
}

impl Weights {
    pub fn load(
        stored: &Stored,
        shard: Shard,
        precision: Precision,
        slot: &DeviceSlot,
    ) -> Result<Self, Fault> {
        let device = slot.device();
        let threads = slot.threads;
        let _mode = shim::InferenceMode::enter();
        shim_gpu::berth_prepare_attention();
        shim::berth_use_threads(threads as i32);
        let options = TensorOptions {
            kind: kind_of(precision.datatype),
            device: device::to_tch(device),
            isa: precision.isa,
        };
        let spec = stored.spec.clone();
        let mut layers = Vec::<Layer>::new();
        let mut count = 0;
        for (id, module) in spec.modules.all.iter().enumerate() {
            let shape = shard.shape(id, module.shape);
            let Some(Part { weight, bias }) = shard.part(stored, id) else {
                layers.push(Layer::absent(id, shape, options)?);
                continue;
            };
            let matrix = match &weight {
                Some(weight) => {
                    Matrix::load(weight, precision.form_of(stored, id, weight.storage()), options)?
                }
                None => layers[spec.modules.embedding].weight.share(),
            };
            count += weight.map_or(0, |weight| weight.value_count());
            layers.push(Layer::new(id, shape, matrix, bias.as_ref(), options)?);
        }
        Ok(Self {
            spec,
            options,
            layers,
            adapters: HashMap::new(),
            stacks: Stacks::default(),
            shard,
            device,
            threads,
            count,
        })
    }

    /// Runs a pass over this many tokens.
    pub(super) fn run<T>(&self, tokens: usize, pass: impl FnOnce() -> Result<T>) -> Result<T> {
        let _mode = shim::InferenceMode::enter();
        let is_small = tokens * self.count < SMALL_PASS;
        shim::berth_use_threads(if is_small { 1 } else { self.threads as i32 });
        pass().map_err(|error| {
            // Their memory may be what it lacked.
            self.stacks.clear();
            device::diagnose(self.device, error)
        })
    }

    pub(super) fn norm(
        &self,
        module: Option<ModuleId>,
        x: Tensor,
        segments: &Segments<'_>,
    ) -> Result<Tensor> {
        match module {
            Some(module) => self.layers[module].norm(&x, segments),
            None => Ok(x),
        }
    }

    /// Where each adapter's rows are, given the adapter and the number of rows of each sequence.
    pub(super) fn segments(
        &self,
        sequences: impl Iterator<Item = (u64, usize)>,
    ) -> Result<Segments<'_>> {
        let sequences = Vec::from_iter(sequences);
        let mut segments = Vec::new();
        let mut start = 0;
        for run in sequences.chunk_by(|a, b| a.0 == b.0) {
            let rows = start..start + run.iter().map(|(_, rows)| rows).sum::<usize>();
            start = rows.end;
            let (adapter, _) = run[0];
            if adapter != BASE && !rows.is_empty() {
                let gone = || Fault::Rejected("the adapter has gone".into());
                let changes = self.adapters.get(&adapter).ok_or_else(gone)?;
                segments.push(Segment { adapter, rows, changes });
            }
        }
        Ok(Segments::new(segments, &self.stacks, self.options))
    }

    /// Every shard is given the same changes, and keeps its own part of them.
    pub(super) fn install(
        &mut self,
        id: u64,
        changes: &Changes,
        all_reduce: &AllReduce,
    ) -> Result<(), Fault> {
        let _mode = shim::InferenceMode::enter();
        let alone = AllReduce::default();
        let Self { layers, adapters, options, spec, shard, device, .. } = self;
        let modules = &spec.modules;
        let applied = adapters.entry(id).or_insert_with(|| layers.iter().map(|_| None).collect());
        for &(module, ref change) in changes.iter() {
            let Some(change) = shard.change(module, modules.all[module].shape, change) else {
                continue;
            };
            let all_reduce = if shard.splits_inputs(module) { all_reduce } else { &alone };
            let Layer { shape, weight, bias, .. } = &layers[module];
            let diagnose = |fault| device::diagnose(*device, fault);
            let loaded =
                LayerAdapter::load(&change, *shape, weight, bias.as_ref(), *options, all_reduce)
                    .map_err(diagnose)?;
            if !loaded.is_finite().map_err(diagnose)? {
                let path = &modules.all[module].path;
                return Err(Fault::BadInput(format!("its weights for {path} are not finite")));
            }
            applied[module] = Some(loaded);
        }
        Ok(())
    }

    pub(super) fn uninstall(&mut self, id: u64) {
        self.adapters.remove(&id);
        self.stacks.clear();
    }
}

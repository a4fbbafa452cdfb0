//! A checkpoint on one device, with the adapters that change it.

use std::{collections::HashMap, sync::Arc};

use berth_checkpoint::{Change, ModuleId, Part, Shard, Stored, spec::ModelSpec};
use berth_core::{device::Device, plan::BASE};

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
    shim,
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
    adapters: HashMap<u64, Vec<Option<LayerAdapter>>>,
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
        let (device, threads) = (slot.device(), slot.threads);
        let _mode = shim::InferenceMode::enter();
        shim::berth_prepare_attention();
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
        Ok(Self { spec, options, layers, adapters: HashMap::new(), shard, device, threads, count })
    }

    /// Runs a pass over this many tokens.
    pub(super) fn run<T>(
        &self,
        tokens: usize,
        pass: impl FnOnce() -> Result<T>,
    ) -> Result<T, Fault> {
        super::rehearsal::panic_if_due();
        let _mode = shim::InferenceMode::enter();
        shim::berth_use_threads(if tokens * self.count < SMALL_PASS {
            1
        } else {
            self.threads as i32
        });
        pass().map_err(|error| device::diagnose(self.device, error))
    }

    /// Where each adapter's rows are, given the adapter and the number of rows of each sequence.
    pub(super) fn segments(
        &self,
        sequences: impl Iterator<Item = (u64, usize)>,
    ) -> Result<Segments<'_>> {
        let (sequences, mut segments, mut start) = (Vec::from_iter(sequences), Vec::new(), 0);
        for run in sequences.chunk_by(|a, b| a.0 == b.0) {
            let rows = start..start + run.iter().map(|(_, rows)| rows).sum::<usize>();
            start = rows.end;
            if run[0].0 != BASE && !rows.is_empty() {
                let changes = self.adapters.get(&run[0].0);
                let changes =
                    changes.ok_or_else(|| Fault::Rejected("the adapter has gone".into()))?;
                segments.push(Segment { rows, changes });
            }
        }
        Ok(Segments::new(segments, self.options))
    }

    /// Every shard is given the same changes, and keeps its own part of them.
    pub(super) fn install_with(
        &mut self,
        id: u64,
        changes: &Changes,
        all_reduce: &AllReduce,
    ) -> Result<(), Fault> {
        let (_mode, alone) = (shim::InferenceMode::enter(), AllReduce::default());
        let Self { layers, adapters, options, spec, shard, .. } = self;
        let modules = &spec.modules;
        let applied = adapters.entry(id).or_insert_with(|| layers.iter().map(|_| None).collect());
        for &(module, ref change) in changes.iter() {
            let Some(own) = shard.change(module, modules.all[module].shape, change) else {
                continue;
            };
            let all_reduce = if shard.splits_inputs(module) { all_reduce } else { &alone };
            let loaded = LayerAdapter::load(&own, &layers[module], *options, all_reduce)
                .and_then(|loaded| Ok((loaded.is_finite()?, loaded)));
            let (is_finite, loaded) =
                loaded.map_err(|error| device::diagnose(self.device, error))?;
            if !is_finite {
                return Err(Fault::BadInput(format!(
                    "its weights for {} are not finite",
                    modules.all[module].path
                )));
            }
            applied[module] = Some(loaded);
        }
        Ok(())
    }
}

impl Adaptable for Weights {
    fn install(&mut self, id: u64, changes: &Changes) -> Result<(), Fault> {
        self.install_with(id, changes, &AllReduce::default())
    }

    fn uninstall(&mut self, id: u64) {
        self.adapters.remove(&id);
    }
}

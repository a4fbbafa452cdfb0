//! A checkpoint on one device, with the adapters that change it.

use std::{collections::HashMap, sync::Arc};

use tch::TchError;

use super::{
    Fault, Seat, device,
    layer::{self, Layer, Place},
    lora::Applied,
    matrix::{Precision, kind_of},
    peers::Peers,
    segments::{Segment, Segments},
    shim,
};
use crate::{
    adapter::BASE,
    checkpoint::{ModuleId, Modules, Slice, Stored, adapter::Change},
    config::Device,
    tensor::HostTensor,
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
    pub(super) modules: Arc<Modules>,
    pub(super) place: Place,
    /// By module, as each adapter's changes are.
    pub(super) layers: Vec<Layer>,
    adapters: HashMap<u64, Vec<Option<Applied>>>,
    slice: Slice,
    device: Device,
    threads: usize,
    count: usize,
}

impl Weights {
    pub fn load(
        stored: &Stored,
        slice: Slice,
        precision: Precision,
        seat: &Seat,
    ) -> Result<Self, Fault> {
        let (device, threads) = (seat.device(), seat.threads);
        let _mode = shim::InferenceMode::enter();
        shim::berth_prepare_attention();
        shim::berth_use_threads(threads as i32);
        let place = Place {
            kind: kind_of(precision.datatype),
            device: device::to_tch(device),
            isa: precision.isa,
        };
        let (modules, mut layers) = (stored.modules.clone(), Vec::new());
        for (id, (module, parameters)) in modules.all.iter().zip(&stored.parameters).enumerate() {
            let own = parameters.as_ref().and_then(|all| slice.parameters(id, module.shape, all));
            let shape = slice.shape(id, module.shape);
            let form = |weight: &HostTensor| precision.form_of(stored, id, weight.datatype());
            layers.push(match own {
                Some(own) => {
                    Layer::load(id, shape, &own, layers.get(modules.embedding), form, place)?
                }
                None => Layer::absent(id, shape, place)?,
            });
        }
        let count = slice.counts(stored).map(|(_, _, weights, _)| weights).sum();
        Ok(Self { modules, place, layers, adapters: HashMap::new(), slice, device, threads, count })
    }

    /// Runs a pass over this many tokens.
    pub(super) fn run<T>(
        &self,
        tokens: usize,
        pass: impl FnOnce() -> layer::Result<T>,
    ) -> Result<T, Fault> {
        super::rehearsal::panic_if_due();
        let _mode = shim::InferenceMode::enter();
        shim::berth_use_threads(if tokens * self.count < SMALL_PASS {
            1
        } else {
            self.threads as i32
        });
        pass().map_err(|error| device::diagnose(self.device, error.into()))
    }

    /// Where each adapter's rows are, given the adapter and the number of rows of each sequence.
    pub(super) fn segments(
        &self,
        sequences: impl Iterator<Item = (u64, usize)>,
    ) -> layer::Result<Segments<'_>> {
        let (sequences, mut segments, mut start) = (Vec::from_iter(sequences), Vec::new(), 0);
        for run in sequences.chunk_by(|a, b| a.0 == b.0) {
            let rows = start..start + run.iter().map(|(_, rows)| rows).sum::<usize>();
            start = rows.end;
            if run[0].0 != BASE && !rows.is_empty() {
                let changes = self.adapters.get(&run[0].0);
                let changes =
                    changes.ok_or_else(|| TchError::Torch("the adapter has gone".into()))?;
                segments.push(Segment { rows, changes });
            }
        }
        Ok(Segments::new(segments, self.place))
    }

    /// Every shard is given the same changes, and keeps its own part of them.
    pub(super) fn install_with(
        &mut self,
        id: u64,
        changes: &Changes,
        peers: &Peers,
    ) -> Result<(), Fault> {
        let (_mode, alone) = (shim::InferenceMode::enter(), Peers::default());
        let Self { layers, adapters, place, modules, slice, .. } = self;
        let applied = adapters.entry(id).or_insert_with(|| layers.iter().map(|_| None).collect());
        for &(module, ref change) in changes.iter() {
            let Some(own) = slice.change(module, modules.all[module].shape, change) else {
                continue;
            };
            let peers = if slice.splits_inputs(module) { peers } else { &alone };
            let loaded = Applied::load(&own, &layers[module], *place, peers)
                .and_then(|loaded| Ok((loaded.is_finite()?, loaded)));
            let (is_finite, loaded) =
                loaded.map_err(|error| device::diagnose(self.device, error.into()))?;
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
        self.install_with(id, changes, &Peers::default())
    }

    fn uninstall(&mut self, id: u64) {
        self.adapters.remove(&id);
    }
}

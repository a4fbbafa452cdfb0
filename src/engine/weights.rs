//! A checkpoint on one device, with the adapters that change it.

use std::{collections::HashMap, sync::Arc};

use tch::{Kind, TchError};

use super::{
    Fault, device,
    layer::{self, Layer, Place},
    lora::Applied,
    segments::{Segment, Segments},
    shim,
};
use crate::{
    adapter::BASE,
    checkpoint::{ModuleId, Modules, Stored, adapter::Change},
    config::Device,
    tensor::Datatype,
};

/// How many weights one step of an adapter's installation may go through.
const INSTALLED_AT_ONCE: usize = 1 << 24;
/// A pass whose tokens times weights come to less than this runs on one thread.
const SMALL_PASS: usize = 1 << 23;

pub struct Weights {
    pub(super) modules: Arc<Modules>,
    pub(super) place: Place,
    /// By module, as each adapter's changes are.
    pub(super) layers: Vec<Layer>,
    adapters: HashMap<u64, Vec<Option<Applied>>>,
    device: Device,
    threads: usize,
    count: usize,
}

impl Weights {
    pub fn load(
        stored: Stored,
        datatype: Datatype,
        device: Device,
        threads: usize,
    ) -> Result<Self, Fault> {
        let _mode = shim::InferenceMode::enter();
        shim::berth_prepare_attention();
        shim::berth_use_threads(threads as i32);
        let kind = match datatype {
            Datatype::Fp16 => Kind::Half,
            Datatype::Bf16 => Kind::BFloat16,
            _ => Kind::Float,
        };
        let (place, count) =
            (Place { kind, device: device::to_tch(device) }, stored.weight_count());
        let (Stored { modules, parameters, .. }, mut layers) = (stored, Vec::new());
        for (id, (module, parameters)) in modules.all.iter().zip(parameters).enumerate() {
            layers.push(match parameters {
                Some(parameters) => Layer::load(
                    id,
                    module.shape,
                    &parameters,
                    layers.get(modules.embedding),
                    place,
                )?,
                None => Layer::absent(id, module.shape, place)?,
            });
        }
        Ok(Self { modules, place, layers, adapters: HashMap::new(), device, threads, count })
    }

    /// Runs a pass over this many tokens.
    pub(super) fn run<T>(
        &self,
        tokens: usize,
        pass: impl FnOnce() -> layer::Result<T>,
    ) -> Result<T, Fault> {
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

    /// Moves some of `changes` to the device, so that a large adapter never holds up a step for long.
    pub fn install(&mut self, id: u64, changes: &mut Vec<(ModuleId, Change)>) -> Result<(), Fault> {
        let _mode = shim::InferenceMode::enter();
        let Self { layers, adapters, place, modules, .. } = self;
        let applied = adapters.entry(id).or_insert_with(|| layers.iter().map(|_| None).collect());
        let mut work = 0;
        while work < INSTALLED_AT_ONCE
            && let Some((module, change)) = changes.pop()
        {
            let loaded = Applied::load(&change, &layers[module], *place)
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
            let reads_base = change.low_rank.as_ref().is_some_and(|pair| pair.magnitude.is_some());
            work += change.weight_count() + usize::from(reads_base) * layers[module].weight.numel();
        }
        Ok(())
    }

    pub fn uninstall(&mut self, id: u64) {
        self.adapters.remove(&id);
    }
}

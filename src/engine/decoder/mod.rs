//! A decoder on one device: its weights, its adapters and its KV cache.

mod attention;
mod pass;

use std::{collections::HashMap, sync::Arc};

use attention::KvCache;
use tch::{Kind, TchError};

use super::{
    Fault, device,
    layer::{self, Layer, Place},
    lora::Applied,
    segments::{Segment, Segments},
    shim, transfer,
};
use crate::{
    checkpoint::{Architecture, ModuleId, Modules, Parameters, adapter::Change},
    config::Device,
    schedule::{BASE, Chunk},
    tensor::Datatype,
};

/// How many weights one step of an adapter's installation may go through.
const INSTALLED_AT_ONCE: usize = 1 << 24;
/// A pass whose tokens times weights come to less than this runs on one thread.
const SMALL_PASS: usize = 1 << 23;

/// A row for each position that a plan wanted, in the plan's order.
pub struct Logits<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

struct Weights {
    model: Architecture,
    modules: Arc<Modules>,
    place: Place,
    /// By module, as each adapter's changes are.
    layers: Vec<Layer>,
    adapters: HashMap<u64, Vec<Option<Applied>>>,
}

pub struct Decoder {
    weights: Weights,
    cache: KvCache,
    device: Device,
    threads: usize,
    weight_count: usize,
    /// Kept between steps, since fresh memory of this size costs more than the copy into it.
    logits: Vec<f32>,
}

pub struct DecoderSetup {
    pub model: Architecture,
    pub modules: Arc<Modules>,
    pub parameters: Vec<Option<Parameters>>,
    pub datatype: Datatype,
    pub cache_blocks: usize,
}

impl Decoder {
    pub fn load(setup: DecoderSetup, device: Device, threads: usize) -> Result<Self, Fault> {
        let DecoderSetup { model, modules, parameters, datatype, cache_blocks } = setup;
        let _mode = shim::InferenceMode::enter();
        shim::berth_prepare_attention();
        shim::berth_use_threads(threads as i32);
        let kind = match datatype {
            Datatype::Fp16 => Kind::Half,
            Datatype::Bf16 => Kind::BFloat16,
            _ => Kind::Float,
        };
        let place = Place { kind, device: device::to_tch(device) };
        let mut layers = Vec::new();
        for (id, (module, parameters)) in modules.all.iter().zip(parameters).enumerate() {
            layers.push(match parameters {
                Some(parameters) => Layer::load(id, module.shape, &parameters, place)?,
                None => Layer::tied_to(&layers[modules.embedding], id, module.shape),
            });
        }
        Ok(Self {
            cache: KvCache::new(&model, cache_blocks, place)?,
            weight_count: layers.iter().map(|layer| layer.weight.numel()).sum(),
            weights: Weights { model, modules, place, layers, adapters: HashMap::new() },
            device,
            threads,
            logits: Vec::new(),
        })
    }

    /// Every token must be in its adapter's vocabulary, and every position in the model's range.
    pub fn step(&mut self, plan: &[Chunk]) -> Result<Logits<'_>, Fault> {
        let _mode = shim::InferenceMode::enter();
        let tokens: usize = plan.iter().map(|chunk| chunk.tokens.len()).sum();
        let is_small = tokens * self.weight_count < SMALL_PASS;
        shim::berth_use_threads(if is_small { 1 } else { self.threads as i32 });
        let logits =
            pass::run(&self.weights, &mut self.cache, plan).and_then(|logits| match logits {
                Some(logits) => {
                    let width = logits.size2()?.1 as usize;
                    Ok(Logits { values: transfer::to_floats(&logits, &mut self.logits)?, width })
                }
                None => Ok(Logits { values: &[], width: 1 }),
            });
        logits.map_err(|error| device::diagnose(self.device, error.into()))
    }

    /// Moves some of `changes` to the device, so that a large adapter never holds up a step for long.
    pub fn install(&mut self, id: u64, changes: &mut Vec<(ModuleId, Change)>) -> Result<(), Fault> {
        let _mode = shim::InferenceMode::enter();
        let Weights { layers, adapters, place, modules, .. } = &mut self.weights;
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
        self.weights.adapters.remove(&id);
    }
}

impl Weights {
    /// Where each adapter's rows are, when each chunk has `rows_of` rows.
    fn segments(
        &self,
        plan: &[Chunk],
        rows_of: fn(&Chunk) -> usize,
    ) -> layer::Result<Segments<'_>> {
        let (mut segments, mut start) = (Vec::new(), 0);
        for run in plan.chunk_by(|a, b| a.adapter == b.adapter) {
            let rows = start..start + run.iter().map(rows_of).sum::<usize>();
            start = rows.end;
            if run[0].adapter != BASE && !rows.is_empty() {
                let changes = self.adapters.get(&run[0].adapter);
                let changes =
                    changes.ok_or_else(|| TchError::Torch("the adapter has gone".into()))?;
                segments.push(Segment { rows, changes });
            }
        }
        Ok(Segments::new(segments, self.place))
    }
}

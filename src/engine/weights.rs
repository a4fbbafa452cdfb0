//! A checkpoint on one device, with the adapters that change it.

use std::{collections::HashMap, sync::Arc};

use berth_checkpoint::{
    Activation, Change, ModuleId, Part, Projection, Shape, Shard, Stored, spec::ModelSpec,
};
use berth_core::{device::Device, plan::BASE};
use berth_kernels::together;
use tch::Tensor;

use crate::{
    DeviceSlot, Fault,
    all_reduce::AllReduce,
    cpu, device,
    layer::Layer,
    lora::LayerAdapter,
    matrix::Matrix,
    options::{Result, TensorOptions, kind_of},
    pointwise,
    precision::{Form, Precision},
    segments::{Segment, Segments},
    shim, shim_gpu,
    stacks::Stacks,
};

/// A pass whose tokens times weights come to less than this runs on one thread.
const SMALL_PASS: usize = 1 << 23;

/// About how many weights a load keeps in their file as well.
const READ_AT_ONCE: usize = 1 << 23;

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
    /// `None` where libtorch or a GPU's kernels do the work.
    pub(crate) cpu: Option<cpu::Model>,
    precision: Precision,
    stacks: Stacks,
    pub(crate) shard: Shard,
    device: Device,
    threads: usize,
    count: usize,
}

/// They are the kernels' threads or libtorch's, and never both, which would fight for the cores.
fn on_threads<T>(threads: usize, has_kernels: bool, work: impl FnOnce() -> T) -> T {
    let keep_libtorch_serial = || shim::berth_use_threads(1);
    if !has_kernels {
        shim::berth_use_threads(threads as i32);
        return work();
    }
    keep_libtorch_serial();
    let outcome = together(threads, keep_libtorch_serial, work);
    shim::berth_use_threads(threads as i32);
    outcome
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
            kind: kind_of(precision.compute_type()),
            device: device::to_tch(device),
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
                    let form = precision.form_of(stored, id, weight.storage());
                    let is_packed = !matches!(form, Form::Dense(_));
                    let load = || Matrix::load(weight, form, options);
                    let matrix = on_threads(threads, is_packed, load)?;
                    let is_linear = matches!(shape, Shape::Linear { .. });
                    if is_linear && precision.has_gpu_kernels() {
                        matrix.narrowed(options)
                    } else {
                        matrix
                    }
                }
                None => layers[spec.modules.embedding].weight.share(),
            };
            let before = count;
            count += weight.map_or(0, |weight| weight.value_count());
            if count / READ_AT_ONCE > before / READ_AT_ONCE {
                berth_checkpoint::release_mapped_pages();
            }
            layers.push(Layer::new(id, shape, matrix, bias.as_ref(), options)?);
        }
        let narrow = layers.iter().filter(|layer| matches!(layer.weight, Matrix::Narrow(_)));
        if let count @ 1.. = narrow.count() {
            tracing::info!(layers = count, "libtorch multiplies quantised weights as they are");
        }
        let cpu =
            precision.isa.map(|isa| cpu::Model::new(isa, spec.clone(), shard.clone(), &layers));
        Ok(Self {
            cpu: cpu.transpose()?,
            precision,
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
        let threads = if is_small { 1 } else { self.threads };
        on_threads(threads, self.cpu.is_some(), pass).map_err(|error| {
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
        match (module, &self.cpu) {
            (Some(module), Some(model)) => model.norm(module, &x, &segments.sequences),
            (Some(module), None) => self.layers[module].norm(&x, segments),
            (None, _) => Ok(x),
        }
    }

    pub(super) fn linear(
        &self,
        module: ModuleId,
        x: &Tensor,
        segments: &Segments<'_>,
    ) -> Result<Tensor> {
        match &self.cpu {
            Some(model) => model.linear(module, x, &segments.sequences),
            None => self.layers[module].linear(x, segments),
        }
    }

    /// A tensor for each part.
    pub(super) fn project(
        &self,
        projection: &Projection,
        x: &Tensor,
        segments: &Segments<'_>,
    ) -> Result<Vec<Tensor>> {
        let results = projection.modules.iter().map(|&id| self.layers[id].linear(x, segments));
        let mut results = results.collect::<Result<Vec<_>>>()?;
        if results.len() == projection.widths.len() {
            return Ok(results);
        }
        let all = if results.len() == 1 { results.remove(0) } else { Tensor::f_cat(&results, 1)? };
        let widths = Vec::from_iter(self.shard.widths(projection).map(|width| width as i64));
        let parts = all.f_split_with_sizes(widths, 1)?;
        Ok(parts.iter().map(Tensor::f_contiguous).collect::<Result<_, _>>()?)
    }

    /// In FP32.
    pub(super) fn parameter(&self, module: ModuleId) -> Result<Tensor> {
        self.layers[module].weight.dense(self.options)
    }

    /// For rows that all have one adapter or none, which may then have its own number of outputs.
    pub(super) fn linear_alone(
        &self,
        module: ModuleId,
        x: &Tensor,
        segments: &Segments<'_>,
    ) -> Result<Tensor> {
        let Some(model) = &self.cpu else { return self.layers[module].linear_alone(x, segments) };
        let y = model.linear(module, x, &segments.sequences)?;
        match segments.changing(module).next() {
            Some((_, change)) => Ok(y.f_narrow(1, 0, change.outputs)?),
            None => Ok(y),
        }
    }

    pub(super) fn activate(&self, x: Tensor, activation: Activation) -> Result<Tensor> {
        match &self.cpu {
            Some(model) => model.activate(x, activation),
            None => pointwise::activate(x, activation),
        }
    }

    /// Scales and caps them. Minus infinity, which marks a token that does not exist, stays.
    pub(super) fn finish_logits(&self, mut logits: Tensor) -> Result<Tensor> {
        if let Some(scale) = self.spec.logits.scale {
            _ = logits.f_mul_scalar_(scale)?;
        }
        let Some(cap) = self.spec.logits.soft_cap else { return Ok(logits) };
        match &self.cpu {
            Some(model) => model.soft_cap(logits, cap),
            None => {
                Ok(logits
                    .f_where_self(&logits.f_isneginf()?, &pointwise::soft_cap(&logits, cap)?)?)
            }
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
        Ok(Segments::new(segments, sequences, &self.stacks, self.options))
    }

    /// For rows that all have one adapter, or none.
    pub(super) fn one_segment(&self, adapter: u64, rows: &Tensor) -> Result<Segments<'_>> {
        self.segments([(adapter, rows.size()[0] as usize)].into_iter())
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
        let Self { layers, adapters, cpu, precision, options, spec, shard, device, .. } = self;
        let modules = &spec.modules;
        let applied = adapters.entry(id).or_insert_with(|| layers.iter().map(|_| None).collect());
        for &(module, ref change) in changes.iter() {
            let Some(change) = shard.change(module, modules.all[module].shape, change) else {
                continue;
            };
            let all_reduce = if shard.splits_inputs(module) { all_reduce } else { &alone };
            let Layer { shape, weight, bias, .. } = &layers[module];
            let diagnose = |fault| device::diagnose(*device, fault);
            let loaded = LayerAdapter::load(
                &change,
                *shape,
                weight,
                bias.as_ref(),
                *precision,
                *options,
                all_reduce,
            )
            .map_err(diagnose)?;
            if !loaded.is_finite().map_err(diagnose)? {
                let path = &modules.all[module].path;
                return Err(Fault::BadInput(format!("its weights for {path} are not finite")));
            }
            if let Some(model) = cpu {
                model.install(id, module, &loaded)?;
            }
            applied[module] = Some(loaded);
        }
        Ok(())
    }

    pub(super) fn uninstall(&mut self, id: u64) {
        self.adapters.remove(&id);
        self.cpu.iter_mut().for_each(|model| model.uninstall(id));
        self.stacks.clear();
    }
}

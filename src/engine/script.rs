//! A TorchScript model on one device.

use std::{path::Path, sync::Arc};

use berth_core::{
    device::Device,
    error::quoted,
    infer::Layout,
    tensor::{Element, HostTensor},
};
use tch::{Kind, Tensor};

use crate::{
    Fault, Forward, device,
    module::{Argument, Container, Module, Parameter, SMALL_CALL, ScriptFacts, Slot},
    shim::{self, Event, Tag},
    torchvision, transfer,
};

/// A faster copy of a module, and the shape of a row on which it was seen to agree.
struct Optimised {
    module: shim::Module,
    row_shape: Vec<i64>,
}

pub struct ScriptModule {
    module: shim::Module,
    optimised: Option<Optimised>,
    device: Device,
    facts: ScriptFacts,
    /// Inputs that index an embedding table, with the table's length.
    index_limits: Vec<(Slot, i64)>,
    /// The lane's, for calls that are large enough.
    threads: i32,
}

impl ScriptModule {
    pub fn load(path: &Path, device: Device, threads: usize) -> Result<Self, Fault> {
        let (module, events) = match shim::Module::load(path, device.gpu()) {
            Err(Fault::LacksOperator(name))
                if name.starts_with("torchvision::") && torchvision::load().is_some() =>
            {
                shim::Module::load(path, device.gpu())?
            }
            loaded => loaded?,
        };
        let mut facts = ScriptFacts::default();
        let mut index_limits = Vec::new();
        let mut weights = 0;
        // Example inputs are only a hint, so a model loads without them.
        let traced_inputs = shim::traced_inputs(path)
            .inspect_err(|fault| tracing::debug!(%fault, "the example inputs cannot be read"))
            .unwrap_or_default();
        for event in events.into_iter().chain(traced_inputs) {
            let Event { tag, number, parameter, text, tensor } = event;
            match (tag, tensor) {
                (Tag::IndexLimit, _) => index_limits.push((Slot { parameter, key: text }, number)),
                (Tag::Weights, _) => weights = number as usize,
                (Tag::TracedInTraining, _) => _ = facts.fixed_in_training.insert(text),
                (Tag::TracedInput, Some(tensor)) => {
                    let slot = Slot { parameter, key: text };
                    let shape = transfer::shape_of(&tensor);
                    let datatype = transfer::datatype_of(number);
                    facts.traced_inputs.extend(datatype.map(|datatype| (slot, datatype, shape)));
                }
                _ => {
                    let container = match tag {
                        Tag::TensorParameter => Some(Container::Tensor),
                        Tag::SequenceParameter => Some(Container::Sequence),
                        Tag::DictParameter => Some(Container::Dict),
                        _ => None,
                    };
                    let optional = number != 0;
                    facts.parameters.push(Parameter { name: text, container, optional });
                }
            }
        }
        facts.traced_inputs.retain(|(slot, ..)| slot.parameter < facts.parameters.len());
        facts.weights = Some(weights);
        let is_small = weights < SMALL_CALL / 32;
        let module = is_small.then(|| frozen(&module, &facts, device)).flatten().unwrap_or(module);
        let threads = threads as i32;
        Ok(Self { module, optimised: None, device, facts, index_limits, threads })
    }

    /// Keeps an optimised copy for inputs of this image's shape, if it gives the same answer.
    pub fn optimise_for(&mut self, image: &HostTensor) {
        self.optimised = self.optimised_copy(image).unwrap_or_else(|fault| {
            tracing::debug!(%fault, "the model cannot be optimised");
            None
        });
    }

    fn optimised_copy(&self, image: &HostTensor) -> Result<Option<Optimised>, Fault> {
        shim::berth_use_threads(self.threads);
        let module = self.module.optimised(true)?;
        let answer = |module: &shim::Module| {
            let events = module.forward(&[(0, "", transfer::to_torch(&[image, image])?)])?;
            Ok::<_, Fault>(Vec::from_iter(events.into_iter().filter_map(|event| event.tensor)))
        };
        let plain = answer(&self.module)?;
        let fast = answer(&module)?;
        let is_close = |(plain, fast): (&Tensor, &Tensor)| {
            plain.size() == fast.size()
                && plain.f_allclose(fast, 1e-4, 1e-4, false).unwrap_or(false)
        };
        let row_shape = transfer::to_torch(&[image])?.size().split_off(1);
        let agrees = plain.len() == fast.len() && plain.iter().zip(&fast).all(is_close);
        Ok(agrees.then_some(Optimised { module, row_shape }))
    }

    /// On a GPU, an index out of range would ruin the device for every caller.
    fn check_indices(&self, arguments: &[Argument<'_>]) -> Result<(), Fault> {
        for (slot, limit) in &self.index_limits {
            let parts =
                arguments.iter().filter(|given| given.slot == slot).flat_map(|given| &given.parts);
            let mut indices =
                parts.flat_map(|part| part.elements()).map(|index| index.as_f64().trunc());
            if let Some(index) = indices.find(|index| !(0.0..*limit as f64).contains(index)) {
                return Err(Fault::BadInput(format!(
                    "input {}: index {} is out of range for an embedding of {limit} rows",
                    slot.name(&self.facts.parameters),
                    quoted(&index.to_string())
                )));
            }
        }
        Ok(())
    }

    fn call(&self, arguments: &[Argument<'_>]) -> Result<Forward, Fault> {
        let uses = |part: &&HostTensor| match part.rows() {
            Some(rows) if self.facts.has_cheap_rows(part.datatype(), part.shape()) => rows,
            _ => part.elements().len(),
        };
        let uses: usize = arguments.iter().flat_map(|argument| &argument.parts).map(uses).sum();
        let is_small = uses.saturating_mul(self.facts.weights.unwrap_or(0).max(512)) < SMALL_CALL;
        shim::berth_use_threads(if is_small { 1 } else { self.threads });
        let mut on_device = Vec::with_capacity(arguments.len());
        for Argument { slot, parts } in arguments {
            let tensor = transfer::send(parts, self.device)?;
            on_device.push((slot.parameter, slot.key.as_str(), tensor));
        }
        let module = match (&self.optimised, &on_device[..]) {
            (Some(Optimised { module, row_shape }), [(0, "", image)])
                if image.kind() == Kind::Float && image.size().get(1..) == Some(&row_shape[..]) =>
            {
                module
            }
            _ => &self.module,
        };
        let mut outputs = Vec::new();
        let layout = read_output(&mut module.forward(&on_device)?.into_iter(), &mut outputs);
        Forward::new(self.device, Arc::new(layout), outputs)
    }
}

impl Module for ScriptModule {
    fn facts(&self) -> &ScriptFacts {
        &self.facts
    }

    fn forward(&mut self, arguments: &[Argument<'_>]) -> Result<Forward, Fault> {
        self.check_indices(arguments)?;
        self.call(arguments).map_err(|fault| device::diagnose(self.device, fault))
    }
}

/// Freezing saves a small model the look-up of each layer and weight, which is half of its time.
/// `None` unless the frozen one gives the same bits on inputs like the trace's.
fn frozen(module: &shim::Module, facts: &ScriptFacts, device: Device) -> Option<shim::Module> {
    let size: usize =
        facts.traced_inputs.iter().map(|(.., shape)| shape.iter().product::<usize>()).sum();
    if device != Device::Cpu || !(1..=1 << 16).contains(&size) {
        return None;
    }
    let copy = module.optimised(false).ok()?;
    let answer = |module: &shim::Module| {
        let inputs = facts.traced_inputs.iter().map(|(slot, datatype, shape)| {
            let element = |at: usize| {
                let wave = Element::Float((at as f64).sin());
                if datatype.is_float() { wave } else { Element::Integer(0) }
            };
            let elements = (0..shape.iter().product()).map(element);
            let tensor = HostTensor::from_elements(*datatype, shape.clone(), elements)?;
            Some((slot.parameter, slot.key.as_str(), transfer::to_torch(&[&tensor]).ok()?))
        });
        let mut events = module.forward(&inputs.collect::<Option<Vec<_>>>()?).ok()?.into_iter();
        let mut outputs = Vec::new();
        let layout = read_output(&mut events, &mut outputs);
        Some((layout, outputs.iter().map(transfer::to_host).collect::<Result<Vec<_>, _>>().ok()?))
    };
    (answer(module)? == answer(&copy)?).then_some(copy)
}

fn read_output(events: &mut impl Iterator<Item = Event>, tensors: &mut Vec<Event>) -> Layout {
    let Some(event) = events.next() else { return Layout::Nothing };
    match event.tag {
        Tag::Tensor => {
            tensors.push(event);
            Layout::Tensor(tensors.len() - 1)
        }
        Tag::List => {
            Layout::List((0..event.number).map(|_| read_output(events, tensors)).collect())
        }
        Tag::Dict => {
            let entries = (0..event.number).map(|_| {
                let key = events.next().map(|key| key.text).unwrap_or_default();
                (key, read_output(events, tensors))
            });
            Layout::Dict(entries.collect())
        }
        _ => Layout::Nothing,
    }
}

//! One forward call, and what its outcome teaches about the model.

use std::sync::Arc;

use berth_core::{
    infer::Response,
    tensor::{HostTensor, TensorSpec},
};
use berth_engine::{Argument, Fault, Forward, Module, metered};

use super::{shared::Shared, signature::Column};

/// With this many inputs in doubt or fewer, every mix of FP32 and their fallbacks is tried.
const MAX_INPUTS_TO_MIX: usize = 4;

/// Callers choose a dict's keys, so what is remembered about them needs a bound.
const MAX_REMEMBERED_DATATYPES: usize = 256;

pub struct Executor {
    pub module: Box<dyn Module>,
    pub shared: Arc<Shared>,
    pub has_answered: bool,
    /// How many times larger the output was than the input, in the latest probe or slice.
    pub growth: usize,
}

impl Executor {
    pub fn run(&mut self, parts: &[&[Column]]) -> Result<Response, Fault> {
        let response = self.start(parts).and_then(|forward| self.finish(forward))?;
        let columns = parts.iter().flat_map(|part| part.iter());
        let input: usize = columns.map(|column| column.values.tensor.data().len()).sum();
        self.growth = response.size_in_bytes() / input.max(1);
        Ok(response)
    }

    pub fn finish(&mut self, forward: Forward) -> Result<Response, Fault> {
        let response = forward.finish().inspect_err(|fault| self.shared.context().note(fault))?;
        self.learn_outputs(&response);
        Ok(response)
    }

    /// Starts `parts`, which have one row signature, as one batch.
    pub fn start(&mut self, parts: &[&[Column]]) -> Result<Forward, Fault> {
        let (settled, in_doubt) = self.fallback_columns(parts);
        let first_fault = match self.attempt(parts, &settled) {
            Err(fault) if fault.is_rejection() => fault,
            outcome => return outcome,
        };
        let mixes: Vec<Vec<usize>> = if in_doubt.len() <= MAX_INPUTS_TO_MIX {
            let chosen = |bits: usize| (0..in_doubt.len()).filter(move |bit| bits >> bit & 1 == 1);
            let mix = |bits| chosen(bits).map(|bit| in_doubt[bit]).collect();
            (1..1 << in_doubt.len()).rev().map(mix).collect()
        } else {
            vec![in_doubt]
        };
        let mut other_fault = None;
        for mix in mixes {
            match self.attempt(parts, &[&settled[..], &mix].concat()) {
                Err(fault) if fault.is_rejection() => _ = other_fault.get_or_insert(fault),
                outcome => return outcome,
            }
        }
        let Some(other) = other_fault.filter(|other| *other != first_fault) else {
            return Err(first_fault);
        };
        // The first fault decides the kind, since the other is about datatypes that were only a guess.
        let both = format!("{first_fault} (and read as integers: {other})");
        Err(match first_fault {
            Fault::WrongDatatype(_) => Fault::WrongDatatype(both),
            _ => Fault::Rejected(both),
        })
    }

    /// The columns whose fallback the model is known to need, and those where it may.
    fn fallback_columns(&self, parts: &[&[Column]]) -> (Vec<usize>, Vec<usize>) {
        let mut settled = Vec::new();
        let mut in_doubt = Vec::new();
        for (index, column) in parts[0].iter().enumerate() {
            let fallback =
                |part: &[Column]| part[index].values.fallback.as_ref().map(HostTensor::datatype);
            let common = fallback(parts[0])
                .filter(|&first| parts.iter().all(|part| fallback(part) == Some(first)));
            let Some(common) = common else { continue };
            match self.shared.learned.read().datatypes.get(&column.slot) {
                Some(&known) if known == common => settled.push(index),
                Some(_) => {}
                None => in_doubt.push(index),
            }
        }
        (settled, in_doubt)
    }

    fn attempt(&mut self, parts: &[&[Column]], on_fallback: &[usize]) -> Result<Forward, Fault> {
        let mut arguments = Vec::with_capacity(parts[0].len());
        for (index, column) in parts[0].iter().enumerate() {
            let tensors =
                parts.iter().map(|part| &part[index].values).map(|values| match &values.fallback {
                    Some(fallback) if on_fallback.contains(&index) => fallback,
                    _ => &values.tensor,
                });
            arguments.push(Argument { slot: &column.slot, parts: tensors.collect() });
        }
        let outcome = metered(&self.shared.context().ledger, || self.module.forward(&arguments));
        match &outcome {
            Ok(_) => self.learn_datatypes(parts, &arguments),
            Err(fault) => self.shared.context().note(fault),
        }
        outcome
    }

    fn learn_datatypes(&self, parts: &[&[Column]], arguments: &[Argument<'_>]) {
        for (index, argument) in arguments.iter().enumerate() {
            if parts.iter().any(|part| part[index].values.guessed) {
                let datatypes = &mut self.shared.learned.write().datatypes;
                if datatypes.len() < MAX_REMEMBERED_DATATYPES {
                    datatypes.entry(argument.slot.clone()).or_insert(argument.parts[0].datatype());
                }
            }
        }
    }

    fn learn_outputs(&mut self, response: &Response) {
        if !std::mem::replace(&mut self.has_answered, true) {
            self.shared.learned.write().outputs = response.specs();
        }
        // An axis that has had two sizes has any.
        let fits = |(spec, tensor): (&TensorSpec, &HostTensor)| spec.allows(tensor.shape());
        if !self.shared.learned.read().outputs.iter().zip(&response.tensors).all(fits) {
            let mut learned = self.shared.learned.write();
            for (spec, tensor) in learned.outputs.iter_mut().zip(&response.tensors) {
                for (known, &size) in spec.shape.iter_mut().zip(tensor.shape()) {
                    if *known != size as i64 {
                        *known = -1;
                    }
                }
            }
        }
    }

    /// `row` as the model takes it: each column in the datatype that has been settled on.
    pub fn settle(&self, mut row: Vec<Column>) -> Vec<Column> {
        let (settled, _) = self.fallback_columns(&[&row]);
        for (index, Column { values, .. }) in row.iter_mut().enumerate() {
            values.guessed = false;
            if let Some(fallback) = values.fallback.take().filter(|_| settled.contains(&index)) {
                values.tensor = fallback;
            }
        }
        row
    }
}

//! A model of tensors in a worker: a program from `torch.export.save`, which only Python can run, or
//! a compiled package that could abort.

use std::{sync::Arc, time::Duration};

use berth_config::signature;
use berth_core::{
    error::{Error, Result},
    infer::{Layout, Response},
    tensor::{Content, HostTensor, Named},
    units::Limit,
};
use berth_engine::{Argument, Fault, Forward, Module, ScriptFacts};
use serde_json::Value;

use super::{frames::Entry, launch::Launch, worker::Worker};

pub struct ExportedModule {
    worker: Worker,
    facts: ScriptFacts,
}

impl ExportedModule {
    /// This blocks, as each call does, so the model needs a lane of its own.
    pub fn load(launch: Launch, timeout: Limit<Duration>) -> Result<Self> {
        let (worker, facts) = Worker::start(launch, timeout)?;
        let inputs = signature(&facts["inputs"].to_string()).map_err(Error::bad_input)?;
        let facts =
            ScriptFacts::of_export(inputs, facts["max_rows"].as_u64().map(|rows| rows as usize));
        Ok(Self { worker, facts })
    }
}

fn read_layout(value: &Value) -> Layout {
    match value {
        Value::Array(items) => Layout::List(items.iter().map(read_layout).collect()),
        Value::Object(entries) => Layout::Dict(
            entries.iter().map(|(key, item)| (key.clone(), read_layout(item))).collect(),
        ),
        other => other.as_u64().map_or(Layout::Nothing, |index| Layout::Tensor(index as usize)),
    }
}

impl Module for ExportedModule {
    fn facts(&self) -> &ScriptFacts {
        &self.facts
    }

    fn forward(&mut self, arguments: &[Argument<'_>]) -> Result<Forward, Fault> {
        let join = |Argument { parts, .. }: &Argument<'_>| {
            Some(Named { name: String::new(), content: Content::Numbers(HostTensor::join(parts)?) })
        };
        let inputs: Option<Vec<Named>> = arguments.iter().map(join).collect();
        let inputs =
            inputs.ok_or_else(|| Fault::Rejected("the rows of a batch differ in shape".into()))?;
        let mut parts = Vec::new();
        let entry = Entry::of_call(&inputs, &mut parts);
        let (layout, outputs) = self.worker.call(entry, &parts)?;
        let numbers = |Named { content, .. }| {
            if let Content::Numbers(tensor) = content { Some(tensor) } else { None }
        };
        Ok(Forward::Done(Response {
            layout: Arc::new(read_layout(&layout)),
            tensors: outputs.into_iter().filter_map(numbers).collect(),
        }))
    }
}

//! A model of tensors in a worker: a program from `torch.export.save`, which only Python can run, or
//! a compiled package that could abort.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use berth_config::signature;
use berth_core::{
    error::{Error, Kind, Result},
    infer::{Layout, Response},
    tensor::{Content, HostTensor, Named},
    units::Limit,
};
use berth_engine::{Argument, Fault, Forward, Module, ScriptFacts};
use serde_json::Value;

use super::{
    frames::{Batch, Entry, Replies},
    process::{Launch, Process},
};

pub struct ExportedModule {
    /// `None` after a loss, until the next call starts another.
    process: Option<Process>,
    launch: Launch,
    timeout: Limit<Duration>,
    facts: ScriptFacts,
}

impl ExportedModule {
    /// This blocks, as each call does, so the model needs a lane of its own.
    pub fn load(launch: Launch, timeout: Limit<Duration>) -> Result<Self> {
        let (process, facts) = Process::start(&launch)?;
        let inputs = signature(&facts["inputs"].to_string()).map_err(Error::bad_input)?;
        let facts =
            ScriptFacts::of_export(inputs, facts["max_rows"].as_u64().map(|rows| rows as usize));
        Ok(Self { process: Some(process), launch, timeout, facts })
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
        let no_worker = |error| Fault::NoWorker(format!("its worker cannot be started: {error}"));
        let mut process = match self.process.take().filter(|process| process.ending().is_none()) {
            Some(process) => process,
            None => Process::start(&self.launch).map_err(no_worker)?.0,
        };
        let mut parts = Vec::new();
        let deadline = Instant::now() + self.timeout.value;
        let batch = Batch { batch: 0, requests: vec![Entry::of_call(&inputs, &mut parts)] };
        let answered =
            process.send(&batch, &parts, deadline).and_then(|()| process.receive(deadline));
        let (Replies { mut replies }, mut parts) =
            answered.map_err(|lost| Fault::NoWorker(lost.as_error(&self.timeout).to_string()))?;
        self.process = Some(process);

        let mut outcome =
            replies.pop().ok_or_else(|| Fault::Rejected("the worker gave no answer".into()))?;
        let (_, outputs) = outcome.take(&mut parts).map_err(|error| match error.kind {
            Kind::TooLarge | Kind::Unavailable => Fault::OverBudget(error.kind, error.to_string()),
            Kind::Handler(413) => Fault::OverBudget(Kind::TooLarge, error.to_string()),
            Kind::Handler(507) => Fault::OutOfMemory,
            _ => Fault::rejection(error.to_string()),
        })?;
        let numbers = |Named { content, .. }| {
            if let Content::Numbers(tensor) = content { Some(tensor) } else { None }
        };
        Ok(Forward::Done(Response {
            layout: Arc::new(read_layout(&outcome.layout)),
            tensors: outputs.into_iter().filter_map(numbers).collect(),
        }))
    }
}

//! A worker that a lane calls and waits for, and starts again if it has been lost.

use std::time::{Duration, Instant};

use berth_core::{
    error::{Kind, Result},
    tensor::Named,
    units::Limit,
};
use berth_engine::Fault;
use bytes::Bytes;
use serde_json::Value;

use super::{
    frames::{Batch, Entry, Replies},
    launch::Launch,
    process::Process,
};

pub struct Worker {
    /// `None` after a loss, until the next call starts another.
    process: Option<Process>,
    launch: Launch,
    timeout: Limit<Duration>,
}

impl Worker {
    /// With what it says about its model.
    pub fn start(launch: Launch, timeout: Limit<Duration>) -> Result<(Self, Value)> {
        let (process, facts) = Process::start(&launch)?;
        Ok((Self { process: Some(process), launch, timeout }, facts))
    }

    /// How its outputs are nested, and those.
    pub fn call(
        &mut self,
        entry: Entry<'_>,
        parts: &[Bytes],
    ) -> Result<(Value, Vec<Named>), Fault> {
        let no_worker = |error| Fault::NoWorker(format!("its worker cannot be started: {error}"));
        let mut process = match self.process.take().filter(|process| process.ending().is_none()) {
            Some(process) => process,
            None => Process::start(&self.launch).map_err(no_worker)?.0,
        };
        let deadline = Instant::now() + self.timeout.value;
        let batch = Batch { batch: 0, requests: vec![entry] };
        let answered =
            process.send(&batch, parts, deadline).and_then(|()| process.receive(deadline));
        let (Replies { mut replies, .. }, mut parts) =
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
        Ok((outcome.layout, outputs))
    }
}

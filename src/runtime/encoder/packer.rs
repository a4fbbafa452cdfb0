//! The lane's side of an encoder: one pass a step, over as many texts as the token budget takes.

use std::{sync::Arc, time::Instant};

use berth_core::error::Result;
use berth_engine::{Encoder, Fault, Matrix, Outputs, Sequence, Step, Task, metered};
use tokio::sync::oneshot;

use crate::{
    adapters::Installer, context::pass_error, inbox::Inbox, schedule::Waiting, service::Call,
};

/// With this many tokens, a GPU is still at work when the host has prepared the next pass.
const LONG_PASS: usize = 4096;

pub struct Job {
    /// Never empty, and all of one adapter.
    pub sequences: Vec<Sequence>,
    pub arrived: Instant,
    /// It keeps its adapter installed, even if the caller has gone.
    pub call: Call,
    pub is_probe: bool,
    pub reply: oneshot::Sender<Result<Vec<Matrix>>>,
}

impl Waiting for Job {
    fn request(&self) -> u64 {
        self.call.memory.request()
    }

    fn rows(&self) -> usize {
        self.sequences.len()
    }

    /// An encoder's batches are measured in tokens.
    fn bytes(&self) -> usize {
        self.sequences.iter().map(Sequence::length).sum()
    }

    fn arrived(&self) -> Instant {
        self.arrived
    }

    fn is_wanted(&self, now: Instant) -> bool {
        now < self.call.deadline && !self.reply.is_closed()
    }

    fn class(&self) -> Option<u64> {
        (!self.is_probe).then_some(0)
    }
}

/// One that the device has been given.
pub struct Pass {
    jobs: Vec<Job>,
    outputs: Result<Outputs, Fault>,
    started: Instant,
}

pub struct Packer {
    pub replica: usize,
    pub encoder: Encoder,
    pub installer: Installer,
    pub unfinished: Option<Pass>,
    /// The halves of a batch that failed.
    pub retries: Vec<Vec<Job>>,
    /// Last, since it holds the memory budget of the tensors above.
    pub inbox: Arc<Inbox<Job>>,
}

impl Task for Packer {
    fn step(&mut self) -> Step {
        let installing = self.installer.step(&mut self.encoder, &self.inbox.context);
        let next = self.retries.pop().map_or_else(|| self.take(), Ok).map(|jobs| self.start(jobs));
        let has_finished = self.unfinished.take().map(|pass| self.finish(pass)).is_some();
        match (next, installing) {
            (Ok(pass), _) if self.should_run_ahead(&pass) => {
                let started = if has_finished { Instant::now() } else { pass.started };
                self.unfinished = Some(Pass { started, ..pass });
            }
            (Ok(pass), _) => self.finish(pass),
            (Err(_), _) if has_finished => {}
            (Err(_), Step::Worked) => {}
            (Err(Step::Finished), installing) => return installing,
            (Err(idle), _) => return idle,
        }
        Step::Worked
    }
}

impl Packer {
    fn take(&self) -> Result<Vec<Job>, Step> {
        let mut jobs = self.inbox.take(self.replica)?;
        for job in jobs.iter().filter(|job| !job.is_probe) {
            job.call.leave_queue(job.arrived, &self.inbox.context.metrics);
        }
        jobs.sort_by_key(|job| job.sequences[0].adapter);
        Ok(jobs)
    }

    fn start(&self, jobs: Vec<Job>) -> Pass {
        let started = Instant::now();
        let batch = Vec::from_iter(jobs.iter().flat_map(|job| &job.sequences));
        let outputs = metered(&self.inbox.context.ledger, || self.encoder.start(&batch));
        Pass { jobs, outputs, started }
    }

    fn should_run_ahead(&self, pass: &Pass) -> bool {
        self.encoder.runs_ahead() && pass.jobs.iter().map(Job::bytes).sum::<usize>() >= LONG_PASS
    }

    fn finish(&mut self, Pass { mut jobs, outputs, started }: Pass) {
        let context = &self.inbox.context;
        let outcome = outputs
            .and_then(|outputs| self.encoder.finish(outputs))
            .inspect_err(|fault| context.note(fault));
        let batch: Vec<&Sequence> = jobs.iter().flat_map(|job| &job.sequences).collect();
        if !jobs[0].is_probe {
            let metrics = &context.metrics;
            metrics.inference.record_since(started);
            metrics.record_batch(jobs.len(), batch.len());
            let adapters = batch.chunk_by(|a, b| a.adapter == b.adapter).count();
            metrics.with_adapters().in_batch.observe(adapters as f64);
        }
        match outcome {
            Ok(outputs) => {
                let mut outputs = outputs.into_iter();
                for job in jobs {
                    // The caller may have gone.
                    _ = job.reply.send(Ok(outputs.by_ref().take(job.sequences.len()).collect()));
                }
            }
            // Halving finds the guilty request, and also fits a batch into less memory.
            Err(fault) if jobs.len() > 1 && (fault.is_memory() || fault.is_rejection()) => {
                self.retries.extend([jobs.split_off(jobs.len() / 2), jobs]);
            }
            Err(fault) => {
                let error = pass_error(&fault, "--max-batch-tokens");
                jobs.into_iter().for_each(|job| _ = job.reply.send(Err(error.clone())));
            }
        }
    }
}

//! The lane's side of an encoder: one pass a step, over as many texts as the token budget takes.

use std::{sync::Arc, time::Instant};

use berth_core::error::Result;
use berth_engine::{Encoder, Fault, Matrix, Sequence, Step, Task};
use tokio::sync::oneshot;

use crate::{
    adapter::Adapter, adapters::Installer, context::pass_error, inbox::Inbox, schedule::Waiting,
};

pub struct Job {
    /// Never empty, and all of one adapter.
    pub sequences: Vec<Sequence>,
    pub arrived: Instant,
    pub deadline: Instant,
    pub is_probe: bool,
    pub reply: oneshot::Sender<Result<Vec<Matrix>>>,
    /// Keeps it installed, even if the caller has gone.
    pub _adapter: Option<Arc<Adapter>>,
}

impl Waiting for Job {
    fn rows(&self) -> usize {
        self.sequences.len()
    }

    /// An encoder's batches are measured in tokens.
    fn bytes(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.ids.len()).sum()
    }

    fn arrived(&self) -> Instant {
        self.arrived
    }

    fn is_wanted(&self, now: Instant) -> bool {
        now < self.deadline && !self.reply.is_closed()
    }

    fn is_mergeable(&self) -> bool {
        !self.is_probe
    }
}

pub struct Packer {
    pub replica: usize,
    pub encoder: Encoder,
    pub installer: Installer,
    /// The halves of a batch that failed.
    pub retries: Vec<Vec<Job>>,
    /// Last, since it holds the memory budget of the tensors above.
    pub inbox: Arc<Inbox<Job>>,
}

impl Task for Packer {
    fn step(&mut self) -> Step {
        let installing = self.installer.step(&mut self.encoder.weights, &self.inbox.context);
        match (self.retries.pop().map_or_else(|| self.take(), Ok), installing) {
            (Ok(jobs), _) => self.run(jobs),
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
            self.inbox.context.metrics.queue.record_since(job.arrived);
        }
        jobs.sort_by_key(|job| job.sequences[0].adapter);
        Ok(jobs)
    }

    fn run(&mut self, mut jobs: Vec<Job>) {
        let context = &self.inbox.context;
        let started = Instant::now();
        let batch: Vec<&Sequence> = jobs.iter().flat_map(|job| &job.sequences).collect();
        let outcome = self.encoder.run(&batch).inspect_err(|fault| context.note(fault));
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
            Err(fault)
                if jobs.len() > 1 && (fault == Fault::OutOfMemory || fault.is_rejection()) =>
            {
                self.retries.extend([jobs.split_off(jobs.len() / 2), jobs]);
            }
            Err(fault) => {
                let error = pass_error(&fault, "--max-batch-tokens");
                jobs.into_iter().for_each(|job| _ = job.reply.send(Err(error.clone())));
            }
        }
    }
}

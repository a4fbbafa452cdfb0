//! The lane's side of a generator: one forward pass a step, for every sequence that can take part.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{Receiver, TryRecvError},
    },
    time::Instant,
};

use tokio::sync::oneshot;

use super::answer::{self, Answer};
use crate::{
    checkpoint::{ModuleId, adapter::Change},
    engine::{Decoder, Fault, Step, Task},
    error::{Error, Kind},
    handler::Context,
    metrics::GenerationMetrics,
    schedule::{BLOCK_TOKENS, Budget, Chunk, Scheduler, Sequence},
};

pub enum Command {
    Generate(Vec<Sequence<Answer>>),
    Install(Installation),
    Uninstall(u64),
}

pub struct Installation {
    pub id: u64,
    pub changes: Vec<(ModuleId, Change)>,
    pub done: oneshot::Sender<Result<(), Fault>>,
}

pub struct Stepper {
    pub decoder: Decoder,
    pub scheduler: Scheduler<Answer>,
    pub budget: Budget,
    pub commands: Receiver<Command>,
    pub context: Arc<Context>,
    pub metrics: Arc<GenerationMetrics>,
    pub installations: VecDeque<Installation>,
    /// After a failed pass, the budget shrinks until one works, and then grows back.
    pub reduced: Option<Budget>,
}

impl Task for Stepper {
    fn step(&mut self) -> Step {
        let is_open = self.take_commands();
        let has_installed = self.install_some();
        self.drop_unwanted();
        let preemptions = self.scheduler.preemptions;
        let plan = self.scheduler.plan(self.reduced.unwrap_or(self.budget));
        self.metrics.preemptions.inc_by(self.scheduler.preemptions - preemptions);
        self.report_load();
        if plan.is_empty() {
            return match (has_installed, is_open) {
                (true, _) => Step::Worked,
                (false, true) => Step::Idle(None),
                (false, false) => Step::Finished,
            };
        }
        // The lane would try the same plan again for ever.
        if catch_unwind(AssertUnwindSafe(|| self.run(&plan))).is_err() {
            let error = Error::new(Kind::Internal, "the model stopped while it held this request");
            plan.iter()
                .for_each(|chunk| self.scheduler.sequence_of(chunk).state.fail(error.clone()));
        }
        Step::Worked
    }
}

impl Stepper {
    /// False once nobody can send any more.
    fn take_commands(&mut self) -> bool {
        loop {
            match self.commands.try_recv() {
                Ok(Command::Generate(all)) => {
                    all.into_iter().for_each(|one| self.scheduler.add(one))
                }
                Ok(Command::Install(installation)) => self.installations.push_back(installation),
                Ok(Command::Uninstall(id)) => {
                    self.installations.retain(|installation| installation.id != id);
                    self.decoder.uninstall(id);
                }
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    fn install_some(&mut self) -> bool {
        let Some(mut next) = self.installations.pop_front() else { return false };
        match self.decoder.install(next.id, &mut next.changes) {
            Ok(()) if !next.changes.is_empty() => self.installations.push_back(next),
            outcome => _ = next.done.send(outcome.inspect_err(|fault| self.context.note(fault))),
        }
        true
    }

    fn drop_unwanted(&mut self) {
        let now = Instant::now();
        self.scheduler.retain(|Sequence { state: answer, .. }| {
            if now >= answer.caller.deadline && !answer.is_over {
                answer.fail(Error::deadline(&self.context.settings.request_timeout));
            }
            !answer.is_over && !answer.caller.events.is_closed()
        });
    }

    fn report_load(&self) {
        self.context.metrics.queue_depth.set(self.scheduler.waiting() as i64);
        self.metrics.running.set(self.scheduler.running() as i64);
        self.metrics.cache_used.set((self.scheduler.blocks.in_use() * BLOCK_TOKENS) as i64);
    }

    fn measure(&mut self, plan: &[Chunk], tokens: usize, started: Instant) {
        let metrics = &self.context.metrics;
        for chunk in plan {
            let answer = &mut self.scheduler.sequence_of(chunk).state;
            if answer.caller.is_probe {
                return;
            }
            if !std::mem::replace(&mut answer.has_started, true) {
                metrics.queue.observe((started - answer.caller.arrived).as_secs_f64());
            }
        }
        metrics.inference.record_since(started);
        metrics.batch_requests.observe(plan.len() as f64);
        metrics.batch_rows.observe(tokens as f64);
        self.metrics
            .batch_adapters
            .observe(plan.chunk_by(|a, b| a.adapter == b.adapter).count() as f64);
    }

    fn run(&mut self, plan: &[Chunk]) {
        let (tokens, started) = (plan.iter().map(|chunk| chunk.tokens.len()).sum(), Instant::now());
        let logits = match self.decoder.step(plan) {
            Ok(logits) => logits,
            Err(fault) => return self.recover(&fault, plan, tokens),
        };
        self.measure(plan, tokens, started);
        let mut rows = logits.values.chunks_exact(logits.width);
        for chunk in plan {
            let sequence = self.scheduler.advance(chunk);
            for (position, row) in (chunk.end() - chunk.logits..chunk.end()).zip(&mut rows) {
                answer::take_logits(sequence, position, row, &self.metrics);
            }
        }
        self.reduced = self.reduced.filter(|reduced| reduced.tokens < self.budget.tokens).map(
            |Budget { tokens, sequences }| Budget {
                tokens: tokens + tokens.div_ceil(8),
                sequences,
            },
        );
    }

    /// Halving the pass fits it into less memory, and leaves a guilty sequence by itself.
    fn recover(&mut self, fault: &Fault, plan: &[Chunk], tokens: usize) {
        self.context.note(fault);
        let is_lost = matches!(fault, Fault::DeviceLost(_));
        if tokens > 1 && !is_lost {
            self.reduced = Some(Budget { tokens: tokens / 2, ..self.budget });
            return;
        }
        let error = match fault {
            Fault::OutOfMemory => {
                Error::new(Kind::OutOfMemory, "the model ran out of memory; lower --kv-cache-size")
            }
            _ => Error::new(Kind::Internal, format!("the model failed: {fault}")),
        };
        plan.iter().for_each(|chunk| self.scheduler.sequence_of(chunk).state.fail(error.clone()));
    }
}

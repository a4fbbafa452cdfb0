//! The lane's side of a generator: one forward pass a step, for every sequence that can take part.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use berth_core::{
    error::Error,
    plan::{BLOCK_TOKENS, Chunk},
};
use berth_engine::{Decoder, Fault, Logits, Step, Task};
use parking_lot::Mutex;

use super::{
    answer::{self, Answer},
    arrivals::Arrivals,
};
use crate::{
    Context,
    adapters::Installer,
    context::pass_error,
    metrics::GenerationMetrics,
    order::Order,
    schedule::{Budget, Scheduler, Sequence},
};

const LOGITS_WORTH_A_THREAD: usize = 1 << 18;

pub struct Stepper {
    pub decoder: Decoder,
    pub scheduler: Scheduler<Answer>,
    pub budget: Budget,
    pub replica: usize,
    pub arrivals: Arc<Mutex<Arrivals>>,
    pub context: Arc<Context>,
    pub metrics: Arc<GenerationMetrics>,
    pub installer: Installer,
    /// After a failed pass, the budget shrinks until one works, and then grows back.
    pub reduced: Option<Budget>,
    /// Its part of the gauges, which the replicas share.
    pub reported: Load,
}

#[derive(Default)]
pub struct Load {
    waiting: i64,
    running: i64,
    cache_tokens: i64,
}

impl Task for Stepper {
    fn step(&mut self) -> Step {
        let is_open = self.take_arrivals();
        let installing = self.installer.step(&mut self.decoder, &self.context);
        let plan = self.plan();
        self.report_load();
        if plan.is_empty() {
            return match installing {
                Step::Finished if is_open => Step::Idle(None),
                other => other,
            };
        }
        self.catch_panic(&plan, |stepper| stepper.run(&plan));
        Step::Worked
    }
}

impl Stepper {
    /// False once nobody can send any more.
    fn take_arrivals(&mut self) -> bool {
        let arrivals = self.arrivals.clone();
        let load = |scheduler: &Scheduler<Answer>| scheduler.running() + scheduler.waiting();
        loop {
            self.drop_unwanted();
            let mut arrivals = arrivals.lock();
            let mut has_taken = false;
            while let Some(order) =
                arrivals.take(self.replica, load(&self.scheduler), self.budget.sequences)
            {
                match order {
                    Order::Run { job: sequences, .. } => {
                        self.reported.waiting += sequences.len() as i64;
                        self.scheduler.add(sequences);
                    }
                    Order::Panic(rehearsal) => {
                        let plan = self.plan();
                        self.catch_panic(&plan, |_| rehearsal.carry_out());
                    }
                }
                has_taken = true;
            }
            if !has_taken {
                return !arrivals.is_closed;
            }
        }
    }

    fn plan(&mut self) -> Arc<[Chunk]> {
        let plan = self.scheduler.plan(self.reduced.unwrap_or(self.budget));
        self.metrics.preemptions.inc_by(std::mem::take(&mut self.scheduler.preemptions));
        plan.into()
    }

    /// Left to the lane, a panic would have the same plan tried again for ever.
    fn catch_panic(&mut self, plan: &[Chunk], pass: impl FnOnce(&mut Self)) {
        if catch_unwind(AssertUnwindSafe(|| pass(self))).is_err() {
            self.fail(plan, &Error::dropped());
        }
    }

    fn fail(&mut self, plan: &[Chunk], error: &Error) {
        plan.iter().for_each(|chunk| self.scheduler.sequence_of(chunk).state.fail(error.clone()));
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

    fn report_load(&mut self) {
        let load = Load {
            waiting: self.scheduler.waiting() as i64,
            running: self.scheduler.running() as i64,
            cache_tokens: (self.scheduler.blocks.in_use() * BLOCK_TOKENS) as i64,
        };
        self.context.metrics.queue_depth.inc_by(load.waiting - self.reported.waiting);
        self.metrics.running.inc_by(load.running - self.reported.running);
        self.metrics.cache_used.inc_by(load.cache_tokens - self.reported.cache_tokens);
        self.reported = load;
    }

    fn run(&mut self, plan: &Arc<[Chunk]>) {
        let tokens = plan.iter().map(|chunk| chunk.tokens.len()).sum();
        let started = Instant::now();
        let logits = match self.decoder.step(plan) {
            Ok(logits) => logits,
            Err(fault) => return self.recover(&fault, plan, tokens),
        };
        let mut sequences = self.scheduler.advance(plan);
        let metrics = &self.context.metrics;
        if !sequences[0].state.caller.is_probe {
            metrics.inference.record_since(started);
            metrics.record_batch(plan.len(), tokens);
            let adapters = plan.chunk_by(|a, b| a.adapter == b.adapter).count();
            metrics.with_adapters().in_batch.observe(adapters as f64);
            for answer in sequences.iter_mut().map(|sequence| &mut sequence.state) {
                if !std::mem::replace(&mut answer.has_started, true) {
                    metrics.queue.observe((started - answer.caller.arrived).as_secs_f64());
                }
            }
        }
        // On a CPU, libtorch's own threads would still be spinning on the other cores.
        let slot = &self.context.replicas[self.replica].lane.slot;
        let threads = if self.context.is_on_cpu() { 1 } else { slot.threads };
        deliver(plan, sequences, &logits, threads, &self.metrics);
        self.reduced.take_if(|reduced| reduced.tokens >= self.budget.tokens);
        if let Some(reduced) = &mut self.reduced {
            reduced.tokens += reduced.tokens.div_ceil(8);
        }
    }

    /// Halving the pass fits it into less memory, and leaves a guilty sequence by itself.
    fn recover(&mut self, fault: &Fault, plan: &[Chunk], tokens: usize) {
        self.context.note(fault);
        let is_lost = matches!(fault, Fault::DeviceLost(_));
        if tokens > 1 && !is_lost {
            self.reduced = Some(Budget { tokens: tokens / 2, ..self.budget });
            return;
        }
        self.fail(plan, &pass_error(fault, "--kv-cache-size"));
    }
}

/// Gives each sequence its rows. A GPU makes them faster than one thread can sample from them.
fn deliver(
    plan: &[Chunk],
    sequences: Vec<&mut Sequence<Answer>>,
    logits: &Logits<'_>,
    threads: usize,
    metrics: &GenerationMetrics,
) {
    let mut rest = logits.values;
    let width = logits.width;
    let shares = plan.iter().zip(sequences).map(move |(chunk, sequence)| {
        (chunk, sequence, rest.split_off(..chunk.logits * width).unwrap_or_default())
    });
    let shares = Mutex::new(shares);
    let next = || shares.lock().next();
    let work = || {
        for (chunk, sequence, rows) in std::iter::from_fn(next) {
            for (position, row) in (chunk.end() - chunk.logits..).zip(rows.chunks_exact(width)) {
                answer::take_logits(sequence, position, row, metrics);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(logits.values.len() / LOGITS_WORTH_A_THREAD) {
            scope.spawn(work);
        }
        work();
    });
}

//! The lane's side of a generator: one forward pass a step, for every sequence that can take part.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use berth_core::{
    error::{Error, Kind},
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
    metrics::GenerationMetrics,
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
    pub reported: [i64; 3],
}

impl Task for Stepper {
    fn step(&mut self) -> Step {
        let is_open = self.take_arrivals();
        let installing = self.installer.step(&mut self.decoder, &self.context);
        let preemptions = self.scheduler.preemptions;
        let plan: Arc<[Chunk]> = self.scheduler.plan(self.reduced.unwrap_or(self.budget)).into();
        self.metrics.preemptions.inc_by(self.scheduler.preemptions - preemptions);
        self.report_load();
        if plan.is_empty() {
            return match installing {
                Step::Finished if is_open => Step::Idle(None),
                other => other,
            };
        }
        // The lane would try the same plan again for ever.
        if catch_unwind(AssertUnwindSafe(|| self.run(&plan))).is_err() {
            let error = Error::dropped();
            plan.iter()
                .for_each(|chunk| self.scheduler.sequence_of(chunk).state.fail(error.clone()));
        }
        Step::Worked
    }
}

impl Stepper {
    /// False once nobody can send any more.
    fn take_arrivals(&mut self) -> bool {
        loop {
            self.drop_unwanted();
            let (mut arrivals, mut has_taken) = (self.arrivals.lock(), false);
            let load = |scheduler: &Scheduler<_>| scheduler.running() + scheduler.waiting();
            while let Some(sequences) =
                arrivals.take(self.replica, load(&self.scheduler), self.budget.sequences)
            {
                self.reported[0] += sequences.len() as i64;
                self.scheduler.add(sequences);
                has_taken = true;
            }
            if !has_taken {
                return !arrivals.is_closed;
            }
        }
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
        let Self { scheduler, metrics, context, reported, .. } = self;
        let gauges = [&context.metrics.queue_depth, &metrics.running, &metrics.cache_used];
        let now =
            [scheduler.waiting(), scheduler.running(), scheduler.blocks.in_use() * BLOCK_TOKENS];
        for ((gauge, now), before) in gauges.into_iter().zip(now).zip(reported) {
            gauge.inc_by(now as i64 - std::mem::replace(before, now as i64));
        }
    }

    fn run(&mut self, plan: &Arc<[Chunk]>) {
        let (tokens, started) = (plan.iter().map(|chunk| chunk.tokens.len()).sum(), Instant::now());
        let logits = match self.decoder.step(plan) {
            Ok(logits) => logits,
            Err(fault) => return self.recover(&fault, plan, tokens),
        };
        let (mut sequences, metrics) = (self.scheduler.advance(plan), &self.context.metrics);
        if !sequences[0].state.caller.is_probe {
            metrics.inference.record_since(started);
            metrics.batch_requests.observe(plan.len() as f64);
            metrics.batch_rows.observe(tokens as f64);
            metrics
                .with_adapters()
                .in_batch
                .observe(plan.chunk_by(|a, b| a.adapter == b.adapter).count() as f64);
            for Sequence { state: answer, .. } in
                sequences.iter_mut().map(|sequence| &mut **sequence)
            {
                if !std::mem::replace(&mut answer.has_started, true) {
                    metrics.queue.observe((started - answer.caller.arrived).as_secs_f64());
                }
            }
        }
        // On a CPU, libtorch's own threads would still be spinning on the other cores.
        let threads = if self.context.is_on_cpu() {
            1
        } else {
            self.context.replicas[self.replica].lane.slot.threads
        };
        deliver(plan, sequences, &logits, threads, &self.metrics);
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
            _ => Error::internal(format!("the model failed: {fault}")),
        };
        plan.iter().for_each(|chunk| self.scheduler.sequence_of(chunk).state.fail(error.clone()));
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
    let (mut rest, width) = (logits.values, logits.width);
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

//! The lane's side of a generator: one forward pass a step, for every sequence that can take part.
//! A GPU is given its next pass before the last one's tokens are read, so that it never waits.

use std::{
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use berth_core::{
    error::Error,
    plan::{Chunk, Plan},
};
use berth_engine::{Fault, Pending, Step, Task, metered};
use parking_lot::Mutex;

use super::{
    answer::{self, Answer},
    arrivals::Arrivals,
    drafts,
    engine::Engine,
    masks,
};
use crate::{
    Context,
    context::pass_error,
    metrics::GenerationMetrics,
    order::Order,
    schedule::{Budget, Scheduler, Sequence, sort_chunks},
};

/// Up to about this many tokens, a CPU's step waits for its weights, and another token is nearly free.
const TOKENS_WITH_DRAFTS: usize = 6;
/// Further tokens still cost less than steps, and a sequence by itself wastes only its own time.
const TOKENS_OF_A_LONE_DRAFT: usize = 12;

pub struct Stepper {
    pub engine: Box<dyn Engine>,
    pub scheduler: Scheduler<Answer>,
    pub budget: Budget,
    pub replica: usize,
    pub arrivals: Arc<Mutex<Arrivals>>,
    pub context: Arc<Context>,
    pub metrics: Arc<GenerationMetrics>,
    pub unfinished: Option<Pass>,
    /// After a failed pass, the budget shrinks until one works, and then grows back.
    pub reduced: Option<Budget>,
    /// Its part of the gauges, which the replicas share.
    pub reported: Load,
}

/// One that the device has been given.
pub struct Pass {
    plan: Arc<Plan>,
    pending: Pending,
    started: Instant,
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
        let installing = self.engine.tend(&mut self.scheduler.numbers(), &self.context);
        let plan = self.plan();
        self.report_load();
        if plan.chunks.is_empty() && self.unfinished.is_none() {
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
            while let Some(order) = arrivals.take(
                self.replica,
                load(&self.scheduler),
                self.scheduler.requests() < self.budget.sequences,
            ) {
                match order {
                    Order::Run { job: sequences, .. } => {
                        self.reported.waiting += sequences.len() as i64;
                        let request =
                            sequences.first().map(|first| first.state.caller.call.memory.request());
                        self.scheduler.add(request.unwrap_or(0), sequences);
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

    fn plan(&mut self) -> Arc<Plan> {
        let mut chunks = self.scheduler.plan(self.reduced.unwrap_or(self.budget));
        self.add_forced(&mut chunks);
        let is_exact = self.engine.is_batch_invariant();
        if self.context.settings.text.speculates && is_exact && self.reduced.is_none() {
            self.add_drafts(&mut chunks);
        }
        self.metrics.preemptions.inc_by(std::mem::take(&mut self.scheduler.preemptions));
        let mut picks = Vec::new();
        for chunk in &chunks {
            if let Some(sequence) = self.scheduler.sequence_of(chunk) {
                picks.extend(answer::picks(sequence, chunk));
            }
        }
        masks::start(&picks);
        Arc::new(Plan { chunks, picks })
    }

    /// What a grammar forces is a draft that is always right.
    fn add_forced(&mut self, chunks: &mut [Chunk]) {
        let tokens: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let all = self.reduced.unwrap_or(self.budget).tokens.saturating_sub(tokens);
        let mut room = all;
        for chunk in &mut *chunks {
            let Some(sequence) = self.scheduler.sequence_of(chunk) else { continue };
            let Some(guide) = &sequence.state.guide else { continue };
            if chunk.end() == sequence.tokens.len() {
                let mut draft = guide.draft();
                draft.truncate(room.min(sequence.room_for_draft()));
                self.scheduler.add_draft(chunk, draft);
                room -= chunk.drafted;
            }
        }
        if room < all {
            sort_chunks(chunks);
        }
    }

    fn add_drafts(&mut self, chunks: &mut [Chunk]) {
        let tokens: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        let most = if tokens == 1 { TOKENS_OF_A_LONE_DRAFT } else { TOKENS_WITH_DRAFTS };
        let mut room = most.min(self.budget.tokens).saturating_sub(tokens);
        for chunk in chunks {
            let Some(sequence) = self.scheduler.sequence_of(chunk) else { continue };
            let is_decoding = chunk.end() == sequence.tokens.len() && chunk.tokens.len() == 1;
            if is_decoding
                && !sequence.needs_last_token
                && let most @ 1.. = room.min(sequence.room_for_draft())
            {
                let draft = drafts::guess(&sequence.tokens, most);
                self.scheduler.add_draft(chunk, draft);
                self.metrics.drafted_tokens.inc_by(chunk.drafted as u64);
                room -= chunk.drafted;
            }
        }
    }

    /// Left to the lane, a panic would have the same plan tried again for ever.
    fn catch_panic(&mut self, plan: &Plan, pass: impl FnOnce(&mut Self)) {
        let before = self.unfinished.as_ref().map(|pass| pass.plan.clone());
        if catch_unwind(AssertUnwindSafe(|| pass(self))).is_err() {
            self.unfinished = None;
            self.fail(plan, &Error::dropped());
            before.iter().for_each(|plan| self.fail(plan, &Error::dropped()));
        }
    }

    fn fail(&mut self, plan: &Plan, error: &Error) {
        for chunk in &plan.chunks {
            let sequence = self.scheduler.sequence_of(chunk);
            if let Some(sequence) = sequence.filter(|sequence| !sequence.state.is_over) {
                sequence.state.fail(error.clone());
            }
        }
    }

    fn drop_unwanted(&mut self) {
        let now = Instant::now();
        self.scheduler.retain(|Sequence { state: answer, .. }| {
            if now >= answer.caller.call.deadline && !answer.is_over {
                answer.fail(Error::deadline(&self.context.settings.request_timeout));
            }
            !answer.is_over && !answer.caller.events.is_closed()
        });
    }

    fn report_load(&mut self) {
        let blocks = &self.scheduler.blocks;
        let load = Load {
            waiting: self.scheduler.waiting() as i64,
            running: self.scheduler.running() as i64,
            cache_tokens: blocks.layout.tokens_in(blocks.pool.in_use()) as i64,
        };
        self.context.metrics.queue_depth.inc_by(load.waiting - self.reported.waiting);
        self.metrics.running.inc_by(load.running - self.reported.running);
        self.metrics.cache_used.inc_by(load.cache_tokens - self.reported.cache_tokens);
        self.reported = load;
    }

    /// Starts this plan, and then finishes the one before it.
    fn run(&mut self, plan: &Arc<Plan>) {
        let before = self.unfinished.take();
        let mut started = Instant::now();
        let awaited = before.as_ref().map(|pass| &pass.pending);
        let outcome = (!plan.chunks.is_empty())
            .then(|| metered(&self.context.ledger, || self.engine.start(plan, awaited)));
        if let Some(Ok(_)) = outcome {
            self.scheduler.start(&plan.chunks);
        }
        if let Some(before) = before {
            if !self.finish(before) {
                return;
            }
            started = Instant::now();
        }
        match outcome {
            Some(Ok(pending)) => {
                let pass = Pass { plan: plan.clone(), pending, started };
                if self.engine.runs_ahead() {
                    self.unfinished = Some(pass);
                } else {
                    self.finish(pass);
                }
            }
            Some(Err(fault)) => self.recover(&fault, plan),
            None => {}
        }
    }

    /// False if it has failed, and with it any pass that has started since.
    fn finish(&mut self, Pass { plan, pending, started }: Pass) -> bool {
        let picked = match self.engine.finish(pending) {
            Ok(picked) => picked,
            Err(fault) => {
                self.recover(&fault, &plan);
                return false;
            }
        };
        self.record(&plan, started);
        let mut rest = &picked[..];
        for beams in plan.chunks.chunk_by(|a, b| a.sequence == b.sequence) {
            let chunk = &beams[0];
            let picked = rest.split_off(..beams.len() * chunk.logits).unwrap_or_default();
            let Some(sequence) = self.scheduler.finish(chunk) else { continue };
            if sequence.state.search.is_some() && !picked.is_empty() {
                if let next @ [_, ..] = &answer::accept_beams(sequence, picked, &self.metrics)[..] {
                    self.scheduler.branch(chunk, next);
                }
                continue;
            }
            let mut rows = (chunk.end() - chunk.logits..).zip(picked);
            for (position, picked) in rows.by_ref().take(chunk.logits - chunk.drafted) {
                answer::accept(sequence, position, picked, &self.metrics);
            }
            let mut is_over = sequence.state.is_over;
            for (position, picked) in rows {
                let confirmed = if is_over { None } else { self.scheduler.confirm(chunk) };
                let Some(sequence) = confirmed else { break };
                self.metrics.accepted_tokens.inc_by(sequence.state.guide.is_none().into());
                answer::accept(sequence, position, picked, &self.metrics);
                is_over = sequence.state.is_over;
            }
        }
        for chunk in &plan.chunks {
            if let Some(sequence) = self.scheduler.sequence_of(chunk) {
                sequence.state.caller.events.send();
            }
        }
        self.reduced.take_if(|reduced| reduced.tokens >= self.budget.tokens);
        if let Some(reduced) = &mut self.reduced {
            reduced.tokens += reduced.tokens.div_ceil(8);
        }
        true
    }

    fn record(&mut self, plan: &Plan, started: Instant) {
        let metrics = &self.context.metrics;
        let mut has_callers = false;
        for chunk in &plan.chunks {
            let answer = self.scheduler.sequence_of(chunk).map(|sequence| &mut sequence.state);
            let Some(answer) = answer.filter(|answer| !answer.caller.is_probe) else { continue };
            has_callers = true;
            if !std::mem::replace(&mut answer.has_started, true) {
                answer.caller.call.leave_queue(answer.caller.arrived, metrics);
            }
        }
        if has_callers {
            metrics.inference.record_since(started);
            metrics.record_batch(plan.chunks.len(), plan.tokens());
            let adapters = HashSet::<u64>::from_iter(plan.chunks.iter().map(|chunk| chunk.adapter));
            metrics.with_adapters().in_batch.observe(adapters.len() as f64);
        }
    }

    /// Halving the pass fits it into less memory, and leaves a guilty sequence by itself.
    fn recover(&mut self, fault: &Fault, plan: &Plan) {
        self.context.note(fault);
        self.scheduler.rewind();
        let is_lost = matches!(fault, Fault::DeviceLost(_));
        // Images and beams cannot be divided, so a plan may be over its budget.
        let tokens = plan.tokens().min(self.reduced.map_or(usize::MAX, |reduced| reduced.tokens));
        if tokens > 1 && !is_lost {
            self.reduced = Some(Budget { tokens: tokens / 2, ..self.budget });
            return;
        }
        self.fail(plan, &pass_error(fault, "--kv-cache-size"));
    }
}

//! One worker's thread: feeds it batches, and starts another when it dies or hangs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use berth_core::error::{Error, Kind, Result};
use berth_engine::{Step, Task};
use serde_json::json;

use super::{
    frames::{Batch, Entry, Replies},
    job::Job,
    process::{Launch, Lost, Process},
};
use crate::inbox::Inbox;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const IDLE_LOOK_EVERY: Duration = Duration::from_millis(500);
/// After this many failed starts in a row, with no other worker alive, the server gives up.
const MAX_FAILED_STARTS: u32 = 5;

/// What a model's workers share.
pub struct WorkerPool {
    pub inbox: Inbox<Job>,
    pub alive: AtomicUsize,
    /// A server of many models must outlive one that cannot start.
    pub is_vital: bool,
}

pub struct Supervisor {
    process: Option<Process>,
    launch: Launch,
    batch: u64,
    /// Losses since the last answer, which lengthen the pause.
    losses: u32,
    failed_starts: u32,
    last_failure: Option<Error>,
    next_start: Instant,
    /// Last, since it holds the worker's part of the memory budget.
    pool: Arc<WorkerPool>,
}

impl Task for Supervisor {
    fn step(&mut self) -> Step {
        let Some(process) = &self.process else { return self.restart() };
        if let Some(how) = process.ending() {
            self.lose(&Lost::Died(how));
            return Step::Worked;
        }
        match self.pool.inbox.take(0) {
            Ok(jobs) => self.run(jobs),
            Err(Step::Idle(due)) => {
                return Step::Idle(due.into_iter().chain([Instant::now() + IDLE_LOOK_EVERY]).min());
            }
            Err(other) => return other,
        }
        Step::Worked
    }
}

impl Supervisor {
    pub fn new(process: Process, launch: Launch, pool: Arc<WorkerPool>) -> Self {
        Self {
            launch,
            process: Some(process),
            batch: 0,
            losses: 0,
            failed_starts: 0,
            last_failure: None,
            next_start: Instant::now(),
            pool,
        }
    }

    fn run(&mut self, jobs: Vec<Job>) {
        let started = Instant::now();
        let metrics = self.pool.inbox.context.metrics.clone();
        jobs.iter().for_each(|job| metrics.queue.record_since(job.arrived));
        metrics.record_batch(jobs.len(), jobs.len());
        let mut pending: Vec<Option<Job>> = jobs.into_iter().map(Some).collect();
        let outcome = self.exchange(&mut pending);
        metrics.inference.record_since(started);
        let Err(lost) = outcome else { return self.losses = 0 };

        let error = self.lose(&lost);
        let pending: Vec<Job> = pending.into_iter().flatten().collect();
        // Alone, a request shows whether it was the cause.
        let is_guilty = pending.len() == 1;
        for mut job in pending.into_iter().rev() {
            job.is_alone = true;
            if is_guilty || job.has_begun() {
                job.fail(error.clone())
            } else {
                self.pool.inbox.put_back(job)
            }
        }
    }

    /// Ends when every job has its whole answer. The worker's time starts again with each piece.
    fn exchange(&mut self, pending: &mut [Option<Job>]) -> Result<(), Lost> {
        let Some(process) = &mut self.process else { return Ok(()) };
        let timeout = self.pool.inbox.context.settings.python.timeout.value;
        let mut parts = Vec::new();
        let mut deadline = Instant::now() + timeout;
        self.batch += 1;
        let requests =
            pending.iter().flatten().map(|job| Entry::of(&job.message, &mut parts)).collect();
        process.send(&Batch { batch: self.batch, requests }, &parts, deadline)?;
        while pending.iter().any(Option::is_some) {
            let (Replies { replies }, mut parts) = process.receive(deadline)?;
            for mut outcome in replies {
                let index = outcome.index;
                let content = outcome.take(&mut parts);
                let Some(mut job) = pending.get_mut(index).and_then(Option::take) else { continue };
                let was_heard = !job.is_abandoned;
                let goes_on = outcome.goes_on;
                job.deliver(outcome, content, &self.pool.inbox.context.settings.request_timeout);
                // A stream that nobody reads must end by itself in time.
                if was_heard {
                    deadline = Instant::now() + timeout;
                }
                if goes_on && was_heard && job.is_abandoned {
                    process.send(&json!({"batch": self.batch, "cancel": index}), &[], deadline)?;
                }
                pending[index] = goes_on.then_some(job);
            }
            if Instant::now() >= deadline {
                return Err(Lost::Late);
            }
        }
        Ok(())
    }

    /// Kills what is left of the worker. Returns the error for the request that is to blame.
    fn lose(&mut self, lost: &Lost) -> Error {
        let context = &self.pool.inbox.context;
        let error = lost.as_error(&context.settings.python.timeout);
        self.process = None;
        self.pool.alive.fetch_sub(1, Relaxed);
        context.metrics.worker_restarts().inc();
        tracing::warn!(model = context.name, "{error}, and another is started");
        self.pause();
        error
    }

    fn pause(&mut self) {
        self.next_start = Instant::now()
            + FIRST_PAUSE.saturating_mul(1 << self.losses.min(16)).min(LONGEST_PAUSE);
        self.losses += 1;
    }

    fn restart(&mut self) -> Step {
        let WorkerPool { inbox, alive, is_vital } = &*self.pool;
        let launch = &self.launch;
        if inbox.is_closed() {
            return Step::Finished;
        }
        if let Some(error) = self.last_failure.as_ref().filter(|_| alive.load(Relaxed) == 0) {
            let heading = format!("model {:?} has no worker, and cannot start one", launch.model);
            let error = error.clone().under(heading);
            while let Ok(jobs) = inbox.take(0) {
                for mut job in jobs {
                    job.fail(error.clone().with_kind(Kind::Unavailable));
                }
            }
            if *is_vital && self.failed_starts >= MAX_FAILED_STARTS {
                inbox.context.health.report_broken(error);
            }
        }
        if Instant::now() < self.next_start {
            return Step::Idle(Some(self.next_start));
        }
        match Process::start(launch) {
            Ok((process, _)) => {
                self.process = Some(process);
                self.failed_starts = 0;
                self.last_failure = None;
                alive.fetch_add(1, Relaxed);
            }
            Err(error) => {
                tracing::warn!(model = launch.model, "a worker could not be started: {error}");
                self.last_failure = Some(error);
                self.failed_starts += 1;
                self.pause();
            }
        }
        Step::Worked
    }
}

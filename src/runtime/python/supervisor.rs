//! One worker's thread: feeds it batches, and starts another when it dies or hangs.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use berth_core::{
    error::{Error, Kind, Result},
    session::Session,
};
use berth_engine::{Step, Task};
use parking_lot::Mutex;
use serde_json::json;

use super::{
    frames::{Batch, Entry, Replies},
    job::{Attempt, Job},
    launch::Launch,
    process::{Lost, Process},
    sessions::Held,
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
    /// One for each worker, with the requests of its sessions.
    pub pinned: Vec<Inbox<Job>>,
    pub alive: AtomicUsize,
    /// Why the latest start has failed.
    pub failure: Mutex<Option<Error>>,
    /// It is the server's only model.
    pub is_vital: bool,
}

impl WorkerPool {
    pub fn inbox_of(&self, job: &Job) -> &Inbox<Job> {
        let pinned = |session: &Arc<Session>| &self.pinned[session.serial % self.pinned.len()];
        job.message.session.as_ref().map_or(&self.inbox, pinned)
    }

    pub fn ready(&self) -> Result<()> {
        let failure = self.failure.lock().clone().filter(|_| self.alive.load(Relaxed) == 0);
        let Some(error) = failure else { return Ok(()) };
        let name = &self.inbox.context.name;
        let error = error.under(format!("model {name:?} has no worker, and cannot start one"));
        Err(error.with_kind(Kind::Unavailable))
    }
}

pub struct Supervisor {
    process: Option<Process>,
    launch: Launch,
    /// Among the model's workers.
    index: usize,
    sessions: Held,
    swept_at: Instant,
    batch: u64,
    longest_answer: Duration,
    /// Losses since the last answer that no request has caused, which lengthen the pause.
    losses: u32,
    failed_starts: u32,
    next_start: Instant,
    /// Last, since it holds the worker's part of the memory budget.
    pool: Arc<WorkerPool>,
}

impl Task for Supervisor {
    fn step(&mut self) -> Step {
        let Some(process) = &mut self.process else { return self.restart() };
        process.measure();
        if let Some(how) = process.ending() {
            self.lose(&Lost::Died(how));
            self.pause();
            return Step::Worked;
        }
        if let Err(lost) = self.end_sessions() {
            self.lose(&lost);
            return Step::Worked;
        }
        match self.take() {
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
    pub fn new(process: Process, launch: Launch, index: usize, pool: Arc<WorkerPool>) -> Self {
        Self {
            launch,
            index,
            sessions: Held::default(),
            swept_at: Instant::now(),
            process: Some(process),
            batch: 0,
            losses: 0,
            failed_starts: 0,
            longest_answer: Duration::ZERO,
            next_start: Instant::now(),
            pool,
        }
    }

    /// Its own queue and the shared one take turns.
    fn take(&self) -> Result<Vec<Job>, Step> {
        let mut inboxes = [&self.pool.inbox, &self.pool.pinned[self.index]];
        inboxes.rotate_left(self.batch as usize % 2);
        inboxes[0].take(0).or_else(|first| {
            inboxes[1].take(0).map_err(|second| match (first, second) {
                (Step::Idle(first), Step::Idle(second)) => {
                    Step::Idle(first.into_iter().chain(second).min())
                }
                (Step::Idle(_), other) | (other, _) => other,
            })
        })
    }

    /// Tells the worker which sessions' state it can drop.
    fn end_sessions(&mut self) -> Result<(), Lost> {
        if self.swept_at.elapsed() < IDLE_LOOK_EVERY {
            return Ok(());
        }
        self.swept_at = Instant::now();
        let ended = self.sessions.take_ended();
        let Some(process) = self.process.as_mut().filter(|_| !ended.is_empty()) else {
            return Ok(());
        };
        let deadline = Instant::now() + self.pool.inbox.context.settings.python.timeout.value;
        process.send(&json!({"ended": ended}), &[], deadline)
    }

    fn run(&mut self, mut jobs: Vec<Job>) {
        // A batch that fails is run again, which would change a session's state twice.
        if jobs.len() > 1 && jobs.iter().any(|job| job.message.session.is_some()) {
            for job in jobs {
                match self.process {
                    Some(_) => self.run(vec![job]),
                    None => self.pool.inbox_of(&job).put_back(job),
                }
            }
            return;
        }
        jobs.retain_mut(|job| {
            let Some(session) = &job.message.session else { return true };
            let admitted = self.sessions.admit(session, &self.launch.model);
            admitted.map_err(|error| job.fail(error)).is_ok()
        });
        if jobs.is_empty() {
            return;
        }
        let started = Instant::now();
        let metrics = self.pool.inbox.context.metrics.clone();
        jobs.iter().for_each(|job| job.call.leave_queue(job.arrived, &metrics));
        metrics.record_batch(jobs.len(), jobs.len());
        let patience = self.patience(&jobs);
        let mut pending: Vec<Option<Job>> = jobs.into_iter().map(Some).collect();
        let outcome = self.exchange(&mut pending, patience);
        metrics.inference.record_since(started);
        let Err(lost) = outcome else {
            self.longest_answer = self.longest_answer.max(started.elapsed());
            return self.losses = 0;
        };

        let error = self.lose(&lost);
        let timeout = self.pool.inbox.context.settings.python.timeout.value;
        let was_hurried = matches!(lost, Lost::Late) && started.elapsed() < timeout;
        let pending: Vec<Job> = pending.into_iter().flatten().collect();
        let is_alone = pending.len() == 1;
        for mut job in pending {
            if job.has_begun() || (is_alone && (!was_hurried || job.attempt == Attempt::Last)) {
                job.fail(error.clone());
            } else {
                job.attempt = if is_alone { Attempt::Last } else { Attempt::Alone };
                self.pool.inbox_of(&job).put_back(job);
            }
        }
    }

    /// How long the worker may stay silent. While one request could be holding up others, that is
    /// short enough for those to be run again in time, unless the model is known to be that slow.
    fn patience(&self, jobs: &[Job]) -> Duration {
        let settings = &self.pool.inbox.context.settings;
        let whole = settings.request_timeout.value;
        let left = jobs[0].call.deadline.saturating_duration_since(Instant::now());
        let patience = match jobs[0].attempt {
            Attempt::First if jobs.len() == 1 => Duration::MAX,
            Attempt::First => (left / 2).max(whole / 4),
            Attempt::Alone => whole / 8,
            Attempt::Last => left,
        };
        patience.max(4 * self.longest_answer).min(settings.python.timeout.value)
    }

    /// Ends when every job has its whole answer. The worker's time starts again with each piece.
    fn exchange(&mut self, pending: &mut [Option<Job>], patience: Duration) -> Result<(), Lost> {
        let Some(process) = &mut self.process else { return Ok(()) };
        let timeout = self.pool.inbox.context.settings.python.timeout.value;
        let mut parts = Vec::new();
        let mut deadline = Instant::now() + patience;
        self.batch += 1;
        let requests =
            pending.iter().flatten().map(|job| Entry::of(&job.message, &mut parts)).collect();
        process.send(&Batch { batch: self.batch, requests }, &parts, deadline)?;
        while pending.iter().any(Option::is_some) {
            let (Replies { replies, metrics }, mut parts) = process.receive(deadline)?;
            self.pool.inbox.context.metrics.handler.record(metrics);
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
        self.sessions = Held::default();
        self.pool.alive.fetch_sub(1, Relaxed);
        context.metrics.worker_restarts().inc();
        tracing::warn!(model = context.name, "{error}, and another is started");
        error
    }

    fn pause(&mut self) {
        self.next_start = Instant::now()
            + FIRST_PAUSE.saturating_mul(1 << self.losses.min(16)).min(LONGEST_PAUSE);
        self.losses += 1;
    }

    fn restart(&mut self) -> Step {
        let WorkerPool { inbox, alive, is_vital, .. } = &*self.pool;
        let launch = &self.launch;
        if inbox.is_closed() {
            return Step::Finished;
        }
        if let Err(error) = self.pool.ready() {
            while let Ok(jobs) = self.take() {
                for mut job in jobs {
                    job.fail(error.clone());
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
                *self.pool.failure.lock() = None;
                alive.fetch_add(1, Relaxed);
            }
            Err(error) => {
                tracing::warn!(model = launch.model, "a worker could not be started: {error}");
                *self.pool.failure.lock() = Some(error);
                self.failed_starts += 1;
                self.pause();
            }
        }
        Step::Worked
    }
}

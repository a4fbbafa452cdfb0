//! Takes a batch from the queue and gives each of its requests one answer.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use berth_config::Batching;
use berth_core::{
    bad_input,
    error::{Error, Kind},
    infer::Response,
};
use berth_engine::{Fault, Forward, Module, Step, Task};

use super::{
    executor::Executor,
    independence::{self, NO_BATCH_AXIS, Verdict},
    job::{Job, RowSignature},
    shared::Shared,
    split::Split,
};
use crate::schedule::Waiting;

/// Callers choose the signatures, so what is known about them needs a bound.
const MAX_SIGNATURES: usize = 4096;

/// One bad request can spoil a probe, so a signature gets a few.
const MAX_PROBES: u8 = 3;

/// A GPU takes long enough over inputs of this size for the next call's to be copied meanwhile.
const LARGE_CALL: usize = 1 << 20;

/// One request's call gives about this much at most, so that its lane's other work need not wait long.
const MAX_CPU_OUTPUT: usize = 2 << 20;

/// What is left to do for the batch in hand. Each step is one forward call, or one probe.
enum Work {
    /// Requests that share a call.
    Merged(Vec<Job>),
    /// One request, exactly as it was sent.
    Whole(Job),
    /// One request, some rows at a time.
    Split(Job, Split),
}

/// A forward call for one whole request, or for several that are merged.
struct Call {
    jobs: Vec<Job>,
    forward: Result<Forward, Fault>,
    started: Instant,
}

impl Work {
    fn split(job: Job, rows_at_once: usize) -> Self {
        Self::Split(job, Split::new(rows_at_once))
    }
}

#[derive(Clone, Copy)]
enum Trust {
    Independent,
    Alone,
    /// This many probes were inconclusive, though the model answered the requests themselves.
    Unknown(u8),
}

pub struct Batcher {
    replica: usize,
    executor: Executor,
    shared: Arc<Shared>,
    backlog: VecDeque<Work>,
    /// The call that a GPU is running. The next one starts before it is finished.
    running: Option<Call>,
    /// Failures wait for the rest of their batch, which may show that the model works.
    failed: Vec<(Job, Fault)>,
    trust: HashMap<RowSignature, Trust>,
    /// The signature of the batch in hand, if its probe was inconclusive.
    inconclusive: Option<RowSignature>,
}

impl Task for Batcher {
    fn step(&mut self) -> Step {
        if self.backlog.is_empty() {
            self.inconclusive = None;
            match self.shared.inbox.take(self.replica) {
                Ok(jobs) => self.plan(jobs),
                Err(rest) if self.running.is_none() => return rest,
                Err(_) => {}
            }
        }
        let now = Instant::now();
        match self.backlog.pop_front() {
            Some(Work::Merged(mut jobs)) => {
                jobs.retain(|job| job.is_wanted(now));
                self.run_merged(jobs);
            }
            // Its sender halves it, down to single records, each of which gets a whole answer.
            Some(Work::Whole(job)) if job.has_separate_rows => {
                job.answer(Err(bad_input!("the model's answer has no row for each record")));
            }
            Some(Work::Whole(job)) if job.is_wanted(now) => self.start(vec![job]),
            Some(Work::Split(job, split)) if job.is_wanted(now) => self.run_slice(job, split),
            _ => self.finish_running(),
        }
        if self.executor.has_answered || self.backlog.is_empty() {
            for (job, fault) in self.failed.drain(..) {
                job.answer(Err(blame(fault, self.executor.has_answered)));
            }
        }
        Step::Worked
    }
}

impl Batcher {
    pub fn new(module: Box<dyn Module>, shared: Arc<Shared>, replica: usize) -> Self {
        Self {
            replica,
            executor: Executor { module, shared: shared.clone(), has_answered: false, growth: 0 },
            shared,
            backlog: VecDeque::new(),
            running: None,
            failed: Vec::new(),
            trust: HashMap::new(),
            inconclusive: None,
        }
    }

    fn plan(&mut self, mut jobs: Vec<Job>) {
        if jobs[0].is_warm_up {
            return jobs.into_iter().for_each(|job| self.warm_up(job));
        }
        if let Some(split) = jobs[0].split.take() {
            return self.backlog.push_back(Work::Split(jobs.remove(0), split));
        }
        jobs.iter()
            .for_each(|job| job.call.leave_queue(job.arrived, &self.shared.context().metrics));
        let rows_at_once = self.rows_at_once(&jobs[0]);
        let is_oversized = jobs[0].rows() > rows_at_once;
        if (jobs.len() == 1 && !is_oversized && !jobs[0].has_separate_rows)
            || !self.may_regroup(&jobs)
        {
            for job in jobs {
                let is_split = job.has_separate_rows && job.rows.is_some();
                let work = if is_split { Work::split(job, 1) } else { Work::Whole(job) };
                self.backlog.push_back(work);
            }
        } else if is_oversized {
            self.backlog.push_back(Work::split(jobs.remove(0), rows_at_once));
        } else {
            jobs.iter_mut().for_each(|job| job.has_separate_rows = false);
            self.backlog.push_back(Work::Merged(jobs));
        }
    }

    fn rows_at_once(&self, job: &Job) -> usize {
        let by_input = self.shared.inbox.limits().rows_at_once(job);
        let row_output = self.executor.growth.saturating_mul(job.bytes() / job.rows().max(1));
        let by_output =
            self.shared.context().is_on_cpu().then(|| MAX_CPU_OUTPUT / row_output.max(1));
        by_input.min(by_output.unwrap_or(usize::MAX)).max(1)
    }

    /// Whether rows like these may be merged or split. The first time, that takes a probe.
    fn may_regroup(&mut self, jobs: &[Job]) -> bool {
        if !self.shared.is_batching() {
            return false;
        }
        let signature = jobs[0].row_signature();
        match self.trust.get(&signature) {
            Some(Trust::Independent) => return true,
            Some(Trust::Alone | Trust::Unknown(MAX_PROBES..)) => return false,
            _ if self.shared.context().settings.batching == Batching::On => return true,
            _ => {}
        }
        self.finish_running();
        match independence::probe(&mut self.executor, jobs) {
            Verdict::Independent => {
                self.record(signature, Trust::Independent);
                return true;
            }
            Verdict::Dependent(reason) => self.distrust(&jobs[0], reason),
            Verdict::Unknown => self.inconclusive = Some(signature),
        }
        false
    }

    fn record(&mut self, signature: RowSignature, trust: Trust) {
        if self.trust.len() >= MAX_SIGNATURES {
            self.trust.clear();
        }
        self.trust.insert(signature, trust);
    }

    fn distrust(&mut self, job: &Job, reason: &str) {
        // The only axis of a 1-D input may be its features, which says nothing about other shapes.
        if job.columns.iter().all(|column| column.values.tensor.shape().len() == 1) {
            let model = &self.shared.context().name;
            tracing::warn!(model, "1-D inputs are served unbatched, because {reason}");
            self.record(job.row_signature(), Trust::Alone);
        } else {
            self.shared.stop_batching(reason);
        }
    }

    /// The model answered a request whose single rows it would not.
    fn count_inconclusive(&mut self, signature: RowSignature) {
        let probes = match self.trust.get(&signature) {
            Some(Trust::Unknown(probes)) => probes + 1,
            _ => 1,
        };
        if probes == MAX_PROBES {
            let row_shapes: Vec<_> = signature.iter().map(|(.., shape)| shape).collect();
            let model = &self.shared.context().name;
            tracing::warn!(
                model,
                ?row_shapes,
                "these inputs are served unbatched, because their rows cannot be run one at a time"
            );
        }
        self.record(signature, Trust::Unknown(probes));
    }

    fn start(&mut self, jobs: Vec<Job>) {
        let mut started = Instant::now();
        self.shared.context().metrics.record_batch(jobs.len(), jobs.iter().map(Job::rows).sum());
        let forward = self.executor.start(&Vec::from_iter(jobs.iter().map(|job| &job.columns[..])));
        let is_large = jobs.iter().map(Job::bytes).sum::<usize>() >= LARGE_CALL;
        if self.running.is_some() {
            self.finish_running();
            started = Instant::now();
        }
        if is_large && matches!(forward, Ok(Forward::Running(_))) && self.inconclusive.is_none() {
            self.running = Some(Call { jobs, forward, started });
        } else {
            self.finish(Call { jobs, forward, started });
        }
    }

    fn finish_running(&mut self) {
        if let Some(call) = self.running.take() {
            self.finish(call);
        }
    }

    fn finish(&mut self, Call { jobs, forward, started }: Call) {
        let outcome = forward.and_then(|forward| self.executor.finish(forward));
        self.shared.context().metrics.inference.record_since(started);
        match <[Job; 1]>::try_from(jobs) {
            Ok([job]) => self.answer_whole(job, outcome),
            Err(jobs) => self.answer_merged(jobs, outcome),
        }
    }

    fn answer_whole(&mut self, job: Job, outcome: Result<Response, Fault>) {
        match outcome {
            Ok(response) => {
                if let Some(signature) = self.inconclusive.take() {
                    self.count_inconclusive(signature);
                }
                job.answer(Ok(response));
            }
            Err(fault)
                if fault.is_memory()
                    && job.rows() > 1
                    && self.may_regroup(std::slice::from_ref(&job)) =>
            {
                let half = job.rows() / 2;
                self.backlog.push_front(Work::split(job, half));
            }
            Err(fault) => self.failed.push((job, fault)),
        }
    }

    fn run_merged(&mut self, jobs: Vec<Job>) {
        if jobs.len() < 2 || !self.shared.is_batching() {
            self.run_apart(jobs)
        } else {
            self.start(jobs)
        }
    }

    fn answer_merged(&mut self, mut jobs: Vec<Job>, outcome: Result<Response, Fault>) {
        let rows = jobs.iter().map(Job::rows).sum();
        match outcome {
            Ok(response) if response.rows() == Some(rows) => {
                let mut start = 0;
                for job in jobs {
                    let end = start + job.rows();
                    job.answer(Ok(response.slice_rows(start..end)));
                    start = end;
                }
            }
            Ok(_) => {
                self.distrust(&jobs[0], NO_BATCH_AXIS);
                self.run_apart(jobs);
            }
            // Halving finds the guilty request, and also fits a batch into less memory.
            Err(_) => {
                self.backlog.push_front(Work::Merged(jobs.split_off(jobs.len() / 2)));
                self.backlog.push_front(Work::Merged(jobs));
            }
        }
    }

    fn run_apart(&mut self, jobs: Vec<Job>) {
        jobs.into_iter().rev().for_each(|job| self.backlog.push_front(Work::Whole(job)));
    }

    fn run_slice(&mut self, mut job: Job, mut split: Split) {
        let done = split.done;
        let rows = split.rows_at_once.min(job.rows() - done);
        self.finish_running();
        let metrics = &self.shared.context().metrics;
        metrics.record_batch(1, rows);
        match metrics.inference.time(|| self.executor.run(&[&job.slice_rows(done..done + rows)])) {
            Ok(answer) if answer.rows() != Some(rows) => {
                self.distrust(&job, NO_BATCH_AXIS);
                return self.run_apart(vec![job]);
            }
            Ok(answer) if !split.fits(&answer) => {
                self.distrust(&job, "the shape of its output changes with the other rows");
                return self.run_apart(vec![job]);
            }
            Ok(answer) => {
                // The first slice shows the size of the whole, which is held with one slice.
                if done == 0 {
                    let size = (answer.size_in_bytes() / rows).saturating_mul(rows + job.rows());
                    if let Err(error) = job.call.memory.reserve(size) {
                        return job.answer(Err(error));
                    }
                }
                split.push(&answer, rows, job.rows());
            }
            Err(fault) if fault.is_memory() && rows > 1 => split.rows_at_once = rows / 2,
            Err(fault) => return self.failed.push((job, fault)),
        }
        if split.done < job.rows() {
            job.split = Some(split);
            self.shared.inbox.readmit(job);
        } else if let Some(answer) = split.into_answer() {
            job.answer(answer);
        }
    }

    /// A probe that passes here is not recorded: callers' rows can show what made-up ones do not.
    fn warm_up(&mut self, job: Job) {
        let mut run = || self.executor.run(&[&job.columns]);
        let twice = run().and_then(|first| Ok((first, run()?)));
        let (first, second) = match twice {
            Ok(answers) => answers,
            Err(fault) => return job.answer(Err(fault.into())),
        };
        if !independence::agree(&first, &second) {
            let model = &self.shared.context().name;
            tracing::warn!(model, "the same input gives varying answers, even in eval mode");
            if self.shared.context().settings.batching == Batching::Auto {
                self.shared.stop_batching("its answers vary from call to call");
            }
        } else if job.rows.is_some()
            && self.shared.context().settings.batching == Batching::Auto
            && let Verdict::Dependent(reason) =
                independence::probe(&mut self.executor, std::slice::from_ref(&job))
        {
            self.distrust(&job, reason);
        }
        job.answer(Ok(second));
    }
}

fn blame(fault: Fault, model_has_answered: bool) -> Error {
    match fault {
        Fault::BadInput(cause) => Error::bad_input(cause),
        Fault::WrongDatatype(cause) => bad_input!(
            "the model takes another datatype: {cause}; send that one, or declare it with --inputs"
        ),
        Fault::Rejected(cause) if model_has_answered => {
            bad_input!("the model rejected the input: {cause}")
        }
        Fault::Rejected(cause) => {
            Error::internal(format!("the model failed, and has answered no input yet: {cause}"))
        }
        Fault::OutOfMemory => {
            Error::new(Kind::OutOfMemory, "the model ran out of memory on this input")
        }
        _ => fault.into(),
    }
}

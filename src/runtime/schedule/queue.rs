//! A bounded queue that hands out batches. Requests take turns with their jobs, and no operation
//! looks at more of the queue than it takes out.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

/// What the queue needs to know about a job.
pub trait Waiting {
    fn request(&self) -> u64;
    fn rows(&self) -> usize;
    fn bytes(&self) -> usize;
    fn arrived(&self) -> Instant;
    /// False once its deadline has passed or its caller has gone.
    fn is_wanted(&self, now: Instant) -> bool;
    /// A hash of what the jobs of one batch have in common. `None` when it must run alone.
    fn class(&self) -> Option<u64>;
    /// Whether two jobs of one class can share a batch.
    fn matches(&self, _other: &Self) -> bool {
        true
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// In requests.
    pub queue_length: usize,
    pub batch_rows: usize,
    pub batch_bytes: usize,
    pub batch_requests: usize,
    /// How long a batch with room may wait for more.
    pub delay: Duration,
}

impl Limits {
    /// The most rows of this request that one batch can take.
    pub fn rows_at_once(&self, request: &impl Waiting) -> usize {
        let row_bytes = request.bytes() / request.rows().max(1);
        (self.batch_bytes / row_bytes.max(1)).clamp(1, self.batch_rows)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next<T> {
    /// Never empty. It is within the limits, or it is one request that passes them by itself.
    Batch(Vec<T>),
    WaitUntil(Instant),
    Empty,
}

/// A job's place in the order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket {
    turn: u64,
    serial: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum ClassId {
    Alone(Ticket),
    Shared(u64),
}

#[derive(Default)]
struct Class {
    tickets: BTreeSet<Ticket>,
    rows: usize,
    bytes: usize,
}

#[derive(Default)]
struct Request {
    jobs: usize,
    last_turn: u64,
}

pub struct Queue<T> {
    jobs: BTreeMap<Ticket, (ClassId, T)>,
    classes: HashMap<ClassId, Class>,
    /// The classes that have enough for a batch.
    full: BTreeSet<ClassId>,
    requests: HashMap<u64, Request>,
    /// The latest that has begun a batch.
    turn: u64,
    serial: u64,
    pub limits: Limits,
}

impl<T: Waiting> Queue<T> {
    pub fn new(limits: Limits) -> Self {
        Self {
            jobs: BTreeMap::new(),
            classes: HashMap::new(),
            full: BTreeSet::new(),
            requests: HashMap::new(),
            turn: 0,
            serial: 0,
            limits,
        }
    }

    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    /// Gives the job back when the queue is full of other requests.
    pub fn push(&mut self, job: T, now: Instant) -> Result<Ticket, T> {
        if self.is_full() {
            self.drop_unwanted(now);
        }
        if self.is_full() && !self.requests.contains_key(&job.request()) {
            return Err(job);
        }
        Ok(self.readmit(job))
    }

    /// For the next piece of a request that is under way, which is never refused.
    pub fn readmit(&mut self, job: T) -> Ticket {
        let request = self.requests.entry(job.request()).or_default();
        request.last_turn = request.last_turn.max(self.turn) + 1;
        let turn = request.last_turn;
        self.insert(turn, job)
    }

    /// For a job that was taken, and goes before all that were not.
    pub fn put_back(&mut self, job: T) {
        self.insert(0, job);
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let (id, job) = self.jobs.remove(&ticket)?;
        let class = self.classes.get_mut(&id)?;
        class.tickets.remove(&ticket);
        class.rows -= job.rows();
        class.bytes -= job.bytes();
        if class.tickets.is_empty() {
            self.classes.remove(&id);
        }
        self.review(id);
        let request = self.requests.get_mut(&job.request())?;
        request.jobs -= 1;
        if request.jobs == 0 {
            self.requests.remove(&job.request());
        }
        Some(job)
    }

    /// Takes a batch if one is due, and drops the jobs on the way that nobody wants any more.
    pub fn next(&mut self, now: Instant) -> Next<T> {
        loop {
            self.drop_unwanted(now);
            let Some((first, (id, job))) = self.jobs.first_key_value() else { return Next::Empty };
            let due = job.arrived() + self.limits.delay;
            // Waiting cannot add to any batch once the queue is full.
            let id = if now >= due || self.is_full() || self.full.contains(id) {
                self.turn = self.turn.max(first.turn);
                *id
            } else if let Some(&full) = self.full.first() {
                full
            } else {
                return Next::WaitUntil(due);
            };
            let batch = self.take_batch(id, now);
            if !batch.is_empty() {
                return Next::Batch(batch);
            }
        }
    }

    fn is_full(&self) -> bool {
        self.requests.len() >= self.limits.queue_length
    }

    fn insert(&mut self, turn: u64, job: T) -> Ticket {
        self.serial += 1;
        let ticket = Ticket { turn, serial: self.serial };
        let id = job.class().map_or(ClassId::Alone(ticket), ClassId::Shared);
        let class = self.classes.entry(id).or_default();
        class.tickets.insert(ticket);
        class.rows += job.rows();
        class.bytes += job.bytes();
        self.requests.entry(job.request()).or_default().jobs += 1;
        self.jobs.insert(ticket, (id, job));
        self.review(id);
        ticket
    }

    fn review(&mut self, id: ClassId) {
        let limits = &self.limits;
        let is_full = self.classes.get(&id).is_some_and(|class| {
            matches!(id, ClassId::Alone(_))
                || class.tickets.len() >= limits.batch_requests
                || class.rows >= limits.batch_rows
                || class.bytes >= limits.batch_bytes
        });
        if is_full {
            self.full.insert(id);
        } else {
            self.full.remove(&id);
        }
    }

    fn drop_unwanted(&mut self, now: Instant) {
        while let Some((&ticket, (_, job))) = self.jobs.first_key_value()
            && !job.is_wanted(now)
        {
            self.remove(ticket);
        }
    }

    fn take_batch(&mut self, id: ClassId, now: Instant) -> Vec<T> {
        let limits = self.limits;
        let mut batch = Vec::new();
        let mut rows = 0;
        let mut bytes = 0;
        while let Some(&ticket) = self.classes.get(&id).and_then(|class| class.tickets.first()) {
            let (_, job) = &self.jobs[&ticket];
            if !job.is_wanted(now) {
                self.remove(ticket);
                continue;
            }
            rows += job.rows();
            bytes += job.bytes();
            let fits = batch.len() < limits.batch_requests
                && rows <= limits.batch_rows
                && bytes <= limits.batch_bytes;
            if batch.first().is_some_and(|head| !fits || !job.matches(head)) {
                break;
            }
            batch.extend(self.remove(ticket));
        }
        batch
    }
}

//! A bounded queue that hands out batches, oldest request first.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// What the queue needs to know about a request.
pub trait Waiting {
    fn rows(&self) -> usize;
    fn bytes(&self) -> usize;
    fn arrived(&self) -> Instant;
    /// False once its deadline has passed or its caller has gone.
    fn is_wanted(&self, now: Instant) -> bool;
    /// False when it must run alone.
    fn is_mergeable(&self) -> bool;
    /// Whether two mergeable requests can share a batch.
    fn matches(&self, _other: &Self) -> bool {
        true
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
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

pub struct Queue<T> {
    waiting: VecDeque<T>,
    pub limits: Limits,
}

impl<T: Waiting> Queue<T> {
    pub fn new(limits: Limits) -> Self {
        Self { waiting: VecDeque::new(), limits }
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Gives the request back when the queue is full.
    pub fn push(&mut self, request: T, now: Instant) -> Result<(), T> {
        if self.len() >= self.limits.queue_length {
            self.waiting.retain(|waiting| waiting.is_wanted(now));
        }
        if self.len() >= self.limits.queue_length {
            return Err(request);
        }
        self.waiting.push_back(request);
        Ok(())
    }

    /// For the next piece of a request that is under way, which is never refused.
    pub fn readmit(&mut self, request: T) {
        self.waiting.push_back(request);
    }

    pub fn put_back(&mut self, request: T) {
        self.waiting.push_front(request);
    }

    /// Drops the requests that nobody wants any more, and takes a batch if one is due.
    pub fn next(&mut self, now: Instant) -> Next<T> {
        self.waiting.retain(|waiting| waiting.is_wanted(now));
        let Some(oldest) = self.waiting.front() else { return Next::Empty };
        let due = oldest.arrived() + self.limits.delay;
        // Waiting cannot add to any batch once the queue is full.
        let must_run = now >= due || self.len() >= self.limits.queue_length;
        let mut considered = vec![false; self.len()];
        for first in 0..self.len() {
            if considered[first] {
                continue;
            }
            let (members, is_full) = self.batch_from(first);
            if must_run || is_full {
                // From the back, so that the indices still to come stay right.
                let taken = members.iter().rev().filter_map(|&index| self.waiting.remove(index));
                let mut batch: Vec<T> = taken.collect();
                batch.reverse();
                return Next::Batch(batch);
            }
            members.into_iter().for_each(|index| considered[index] = true);
        }
        Next::WaitUntil(due)
    }

    /// The indices of the batch that starts at `first`, and whether it can take no more.
    fn batch_from(&self, first: usize) -> (Vec<usize>, bool) {
        let head = &self.waiting[first];
        let limits = &self.limits;
        let mut members = vec![first];
        let mut rows = head.rows();
        let mut bytes = head.bytes();
        if !head.is_mergeable() {
            return (members, true);
        }
        for (index, other) in self.waiting.iter().enumerate().skip(first + 1) {
            if !other.is_mergeable() || !other.matches(head) {
                continue;
            }
            if members.len() >= limits.batch_requests
                || rows + other.rows() > limits.batch_rows
                || bytes + other.bytes() > limits.batch_bytes
            {
                return (members, true);
            }
            members.push(index);
            rows += other.rows();
            bytes += other.bytes();
        }
        let is_full = members.len() >= limits.batch_requests
            || rows >= limits.batch_rows
            || bytes >= limits.batch_bytes;
        (members, is_full)
    }
}

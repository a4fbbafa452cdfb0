//! Callers that each send their next request as soon as the last is answered.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use berth_codec::replay::Recorded;
use berth_core::error::{Error, Result};

use super::{client::Client, latency::Latencies};

/// How many answers each caller gets at least, however slow the model.
const LEAST_ANSWERS: usize = 2;

pub struct Load {
    pub client: Client,
    /// From a number that no other request has.
    pub request: Box<dyn Fn(usize) -> Recorded + Send + Sync>,
    pub time: Duration,
    pub sent: AtomicUsize,
}

pub struct Step {
    pub callers: usize,
    /// Good answers a second.
    pub rate: f64,
    pub latencies: Latencies,
    /// What each request that failed was told.
    pub failures: Vec<String>,
}

impl Load {
    pub fn hold(&self, callers: usize) -> Result<Step> {
        let started = Instant::now();
        let work = || {
            let mut outcomes = Vec::new();
            while started.elapsed() < self.time || outcomes.len() < LEAST_ANSWERS {
                let answer = self.client.send(&(self.request)(self.sent.fetch_add(1, Relaxed)))?;
                outcomes.push(if answer.is_good() {
                    Ok(answer.time)
                } else {
                    Err(answer.summary())
                });
            }
            Ok(outcomes)
        };
        let parts: Result<Vec<_>> = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..callers).map(|_| scope.spawn(work)));
            let panicked = |_| Err(Error::internal("a caller ended in a panic"));
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect()
        });
        let seconds = started.elapsed().as_secs_f64();
        let outcomes = Vec::from_iter(parts?.into_iter().flatten());
        let latencies = Latencies::from_iter(outcomes.iter().flatten().copied());
        let failures = outcomes.into_iter().filter_map(Result::err).collect();
        Ok(Step { callers, rate: latencies.count() as f64 / seconds, latencies, failures })
    }
}

impl Step {
    pub fn p99(&self) -> f64 {
        self.latencies.percentile(99).unwrap_or(f64::INFINITY)
    }

    pub fn meets(&self, p99: Duration) -> bool {
        self.failures.is_empty() && self.p99() <= 1e3 * p99.as_secs_f64()
    }
}

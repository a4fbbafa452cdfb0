//! What a model's lane can be told to do.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

pub enum Order<T> {
    /// A job for one replica, as a probe is.
    Run { job: T, replica: usize },
    /// It waits until a replica has requests in hand.
    Panic(Rehearsal),
}

/// A panic on demand, to show under load that one costs only the requests of its own step.
#[derive(Clone, Default)]
pub struct Rehearsal {
    is_done: Arc<AtomicBool>,
}

impl Rehearsal {
    /// Every model gets a copy, and only the first to get here panics.
    pub(crate) fn carry_out(&self) {
        assert!(self.is_done.swap(true, Relaxed), "this panic was asked for");
    }
}

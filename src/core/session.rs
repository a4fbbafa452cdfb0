//! One of SageMaker's stateful sessions.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;

pub struct Session {
    pub id: String,
    /// Sessions go to a model's workers in turn, by this.
    pub serial: usize,
    expires: Instant,
    is_closed: AtomicBool,
    /// The models whose workers have had a request of it.
    models: Mutex<Vec<String>>,
}

impl Session {
    pub fn new(id: String, serial: usize, expires: Instant) -> Self {
        Self { id, serial, expires, is_closed: AtomicBool::new(false), models: Mutex::default() }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub fn is_over(&self) -> bool {
        self.is_closed.load(Relaxed) || Instant::now() >= self.expires
    }

    /// False if a worker of this model has begun it before.
    pub fn begin_in(&self, model: &str) -> bool {
        let mut models = self.models.lock();
        let is_new = !models.iter().any(|known| known == model);
        models.extend(is_new.then(|| model.to_owned()));
        is_new
    }
}

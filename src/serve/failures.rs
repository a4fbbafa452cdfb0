//! The last few requests that failed, for the status page.

use std::collections::VecDeque;

use berth_core::error::{Error, shortened};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::clock::seconds_since_1970;

const KEPT: usize = 30;
const LONGEST: usize = 600;

#[derive(Default)]
pub struct Failures(Mutex<VecDeque<Value>>);

impl Failures {
    /// One caller's text is not for another to read, so it is left out as it is from the log.
    pub fn add(&self, id: &str, model: Option<&str>, error: &Error) {
        let time = seconds_since_1970();
        let message = shortened(&error.redacted(), LONGEST);
        let entry = json!({"time": time, "id": id, "model": model, "status": error.status(), "message": message});
        let mut all = self.0.lock();
        all.truncate(KEPT - 1);
        all.push_front(entry);
    }

    /// The latest first.
    pub fn all(&self) -> Vec<Value> {
        self.0.lock().iter().cloned().collect()
    }
}

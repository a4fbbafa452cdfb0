//! A request's events go to it once a step. Woken for each, its thread would keep taking the
//! lane's core.

use berth_core::{
    error::{Error, Result},
    generation::Event,
};
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

pub struct Outbox {
    sender: UnboundedSender<Result<Vec<Event>>>,
    unsent: Mutex<Vec<Event>>,
}

impl Outbox {
    pub fn new(sender: UnboundedSender<Result<Vec<Event>>>) -> Self {
        Self { sender, unsent: Mutex::default() }
    }

    /// Whether its caller has gone.
    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn push(&self, event: Event) {
        let mut unsent = self.unsent.lock();
        // Most steps have one, and only that much is charged.
        if unsent.is_empty() {
            unsent.reserve_exact(1);
        }
        unsent.push(event);
    }

    pub fn send(&self) {
        let events = std::mem::take(&mut *self.unsent.lock());
        if !events.is_empty() {
            _ = self.sender.send(Ok(events));
        }
    }

    pub fn fail(&self, error: Error) {
        self.send();
        _ = self.sender.send(Err(error));
    }
}

/// A step that ends in a panic may have finished an answer.
impl Drop for Outbox {
    fn drop(&mut self) {
        self.send();
    }
}

//! Waits for the turns that the policy gives, and knows the models that are not loaded.

use std::{collections::BTreeMap, sync::Arc};

use berth_core::error::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::{
    adapters::Registration,
    locate::Origin,
    policy::{Change, Policy, Ticket},
};

const LOADS_AT_ONCE: usize = 4;

pub struct Changes {
    pub policy: Mutex<Policy<Registration>>,
    wakers: Mutex<BTreeMap<Ticket, Arc<Notify>>>,
    /// Models of the server's source that are not loaded, with the reason.
    pub absent: Mutex<BTreeMap<String, (Origin, String)>>,
    pub loads: Semaphore,
    /// Changes run here, and so outlive the request that began them.
    pub runtime: tokio::runtime::Handle,
}

pub struct Turn<'a> {
    changes: &'a Changes,
    pub ticket: Ticket,
}

impl Changes {
    pub fn new() -> Self {
        Self {
            policy: Mutex::new(Policy::new()),
            wakers: Mutex::default(),
            absent: Mutex::default(),
            loads: Semaphore::new(LOADS_AT_ONCE),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    pub async fn take_turn(&self, model: &str, change: Change) -> Result<Turn<'_>> {
        let turn = Turn { changes: self, ticket: self.policy.lock().submit(model, change)? };
        let waker = self.wakers.lock().entry(turn.ticket.clone()).or_default().clone();
        while !self.policy.lock().has_turn(&turn.ticket) {
            waker.notified().await;
        }
        Ok(turn)
    }
}

impl Turn<'_> {
    pub fn claim(&self, name: &str) -> Result<()> {
        self.changes.policy.lock().claim(&self.ticket, name)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let next = self.changes.policy.lock().finish(&self.ticket).cloned();
        let mut wakers = self.changes.wakers.lock();
        wakers.remove(&self.ticket);
        if let Some(waker) = next.and_then(|next| wakers.get(&next)) {
            waker.notify_one();
        }
    }
}

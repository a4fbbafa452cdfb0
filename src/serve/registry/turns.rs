//! The loads and unloads that are under way, and the models that are not loaded.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::locate::Origin;

const LOADS_AT_ONCE: usize = 4;
/// Callers choose the names, so the changes that wait need a bound.
pub const MAX_PENDING: usize = 1024;

#[derive(Clone, Copy)]
pub enum Change {
    Loading,
    Unloading,
}

pub struct Changes {
    /// A name has one change at a time.
    pub under_way: Mutex<BTreeMap<String, Change>>,
    /// Models of the server's source that are not loaded, with the reason.
    pub absent: Mutex<BTreeMap<String, (Origin, String)>>,
    finished: Notify,
    pub pending: Arc<Semaphore>,
    pub loads: Semaphore,
    /// Changes run here, and so outlive the request that began them.
    pub runtime: tokio::runtime::Handle,
}

impl Changes {
    pub fn new() -> Self {
        Self {
            under_way: Mutex::default(),
            absent: Mutex::default(),
            finished: Notify::new(),
            pending: Arc::new(Semaphore::new(MAX_PENDING)),
            loads: Semaphore::new(LOADS_AT_ONCE),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    pub async fn take_turn<'a>(&'a self, name: &'a str, change: Change) -> Turn<'a> {
        loop {
            let finished = self.finished.notified();
            if let Entry::Vacant(entry) = self.under_way.lock().entry(name.to_owned()) {
                entry.insert(change);
                return Turn { changes: self, name };
            }
            finished.await;
        }
    }
}

pub struct Turn<'a> {
    changes: &'a Changes,
    name: &'a str,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.changes.under_way.lock().remove(self.name);
        self.changes.finished.notify_waiters();
    }
}

//! A panic on demand, to show under load that one costs only the requests of its own step.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_DUE: AtomicBool = AtomicBool::new(false);

/// The next forward pass, of any model, will panic.
pub fn rehearse_panic() {
    IS_DUE.store(true, Relaxed);
}

pub(super) fn panic_if_due() {
    assert!(!(IS_DUE.load(Relaxed) && IS_DUE.swap(false, Relaxed)), "this panic was asked for");
}

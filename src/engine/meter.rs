//! Charges the tensors that a forward pass makes on the CPU to the ledger, before each is allocated.

use std::{cell::RefCell, sync::Arc};

use berth_core::{
    error::Error,
    memory::{Ledger, Scratch},
};

use crate::{Fault, shim};

struct Meter {
    scratch: Scratch,
    live: usize,
    refusal: Option<Error>,
}

thread_local! {
    static METER: RefCell<Option<Meter>> = const { RefCell::new(None) };
}

/// Puts back the meter that it has replaced, even after a panic.
struct Replaced(Option<Meter>);

impl Drop for Replaced {
    fn drop(&mut self) {
        METER.set(self.0.take());
    }
}

pub(super) fn install() {
    shim::berth_meter_allocations(count);
}

/// False refuses an allocation. One that is freed has a negative size.
pub(super) extern "C" fn count(size: isize) -> bool {
    let charge = |meter: &RefCell<Option<Meter>>| {
        let Some(meter) = &mut *meter.borrow_mut() else { return true };
        let live = meter.live.saturating_add_signed(size);
        if let Err(refusal) = meter.scratch.grow_to(live) {
            meter.refusal = Some(refusal);
            return false;
        }
        meter.live = live;
        true
    };
    METER.try_with(charge).unwrap_or(true)
}

/// Counts what this thread allocates during `pass`, which fails if the ledger has no room.
pub fn metered<T>(
    ledger: &Arc<Ledger>,
    pass: impl FnOnce() -> Result<T, Fault>,
) -> Result<T, Fault> {
    let meter = Meter { scratch: ledger.scratch(), live: 0, refusal: None };
    let _replaced = Replaced(METER.replace(Some(meter)));
    pass().map_err(|fault| match METER.take().and_then(|meter| meter.refusal) {
        Some(refusal) => Fault::OverBudget(refusal.kind, refusal.to_string()),
        None => fault,
    })
}

/// For memory that has a budget of its own, as the KV cache does.
pub(super) fn unmetered<T>(work: impl FnOnce() -> T) -> T {
    let _replaced = Replaced(METER.take());
    work()
}

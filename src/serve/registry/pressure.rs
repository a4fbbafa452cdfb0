//! The ledger counts what requests need, and allocators keep more than that. When the process nears
//! its limit, that is handed back, and what cannot be is counted too.

use std::{sync::Arc, time::Duration};

use berth_core::{device::Device, memory::Ledger};

use super::host;

const LOOK_EVERY: Duration = Duration::from_millis(10);
const IDLE_LOOK_EVERY: Duration = Duration::from_millis(100);
/// Handing memory back makes the next requests fault it in again.
const LOOKS_BETWEEN_RETURNS: u32 = 20;
/// Nothing is handed back for less than this part of the memory.
const TOLERATED_PART: usize = 16;
/// For the libraries' own pages, and for what is allocated between two looks.
const MARGIN: usize = 160 << 20;
/// Requests keep this much, so that a model which fills the memory still answers.
const LEAST_CEILING: usize = 64 << 20;

/// The thread ends when nobody else has the ledger.
pub fn watch(ledger: &Arc<Ledger>, capacity: usize) {
    let ledger = ledger.clone();
    let watch = move || {
        let mut kept = ledger.scratch();
        let mut excess = 0;
        let mut looks_since_return = 0_u32;
        while Arc::strong_count(&ledger) > 2 {
            let held = ledger.held().saturating_sub(excess);
            let free = capacity.saturating_sub(host::own_memory().unwrap_or(0) as usize + MARGIN);
            excess = ledger.ceiling().saturating_sub((held + free).max(LEAST_CEILING));
            kept.set(excess);
            looks_since_return = looks_since_return.saturating_add(1);
            if excess > capacity / TOLERATED_PART && looks_since_return >= LOOKS_BETWEEN_RETURNS {
                looks_since_return = 0;
                mimalloc::collect(true);
                berth_engine::return_memory(Device::Cpu);
            }
            std::thread::sleep(if held > 0 { LOOK_EVERY } else { IDLE_LOOK_EVERY });
        }
    };
    if let Err(error) = std::thread::Builder::new().name("memory".into()).spawn(watch) {
        tracing::warn!("the process's memory cannot be watched: {error}");
    }
}

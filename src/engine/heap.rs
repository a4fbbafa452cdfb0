//! The C library's heap, which holds libtorch's tensors. Rust's own memory is mimalloc's.

use std::ffi::c_int;

use berth_core::device::Device;
use parking_lot::Mutex;

use crate::shim_gpu;

/// The values that glibc would move towards by itself. Activations then reuse their pages.
const MAP_ABOVE: c_int = 32 << 20;
const KEEP_AT_TOP: c_int = 64 << 20;
const MAP_WEIGHTS_ABOVE: c_int = 4 << 20;

pub(super) fn prepare() {
    set(libc::M_MMAP_THRESHOLD, MAP_ABOVE);
    set(libc::M_TRIM_THRESHOLD, KEEP_AT_TOP);
}

/// Large weights get mappings of their own, which always go back when they are freed. In a heap,
/// they may merge into its top a moment after [`release`], and stay.
pub(super) fn while_loading<T>(load: impl FnOnce() -> T) -> T {
    static LOADS: Mutex<usize> = Mutex::new(0);
    struct Loading;
    impl Drop for Loading {
        fn drop(&mut self) {
            count(|loads| loads - 1);
        }
    }
    fn count(change: fn(usize) -> usize) {
        let mut loads = LOADS.lock();
        *loads = change(*loads);
        set(libc::M_MMAP_THRESHOLD, if *loads > 0 { MAP_WEIGHTS_ABOVE } else { MAP_ABOVE });
    }
    count(|loads| loads + 1);
    let _loading = Loading;
    load()
}

/// The top of a thread's heap is given back only as it is freed: `malloc_trim` leaves it.
pub(super) fn release<T>(tensors: T) {
    set(libc::M_TRIM_THRESHOLD, 0);
    drop(tensors);
    set(libc::M_TRIM_THRESHOLD, KEEP_AT_TOP);
}

/// Hands freed tensors' memory back to the system, which allocators do not do by themselves.
pub fn return_memory(device: Device) {
    if device != Device::Cpu {
        shim_gpu::berth_empty_gpu_cache();
    }
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe { libc::malloc_trim(0) };
}

fn set(parameter: c_int, value: c_int) {
    // SAFETY: `mallopt` takes the allocator's lock, and only changes a threshold.
    unsafe { libc::mallopt(parameter, value) };
}

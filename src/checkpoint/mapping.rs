//! Files that are read from disk as they are touched.
//!
//! Touching a page that has been cut off a file, or that its disk cannot give, raises SIGBUS. The
//! handler here puts zeros in its place, and whoever loads must then throw the result away.

#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ops::Range,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use memmap2::Mmap;
use parking_lot::Mutex;

/// Nothing touches a mapping while it holds this, so the handler can wait for it.
static MAPPED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());
static FAULTS: AtomicU64 = AtomicU64::new(0);
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

struct Mapping(Mmap);

impl Mapping {
    fn addresses(&self) -> Range<usize> {
        self.0.as_ptr().addr()..self.0.as_ptr().addr() + self.0.len()
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPED.lock().retain(|addresses| *addresses != self.addresses());
    }
}

/// How often a mapped file has failed to give its bytes.
pub fn mapping_faults() -> u64 {
    FAULTS.load(SeqCst)
}

/// Takes the pages that have been read out of the process, so that loading never holds a file
/// beside its copy. They stay in the system's cache, and come back if they are touched.
pub fn release_mapped_pages() {
    for addresses in MAPPED.lock().iter() {
        // SAFETY: the mapping is there while it is listed, and nothing has written to it.
        unsafe {
            libc::madvise(addresses.start as *mut c_void, addresses.len(), libc::MADV_DONTNEED)
        };
    }
}

pub fn map_file(path: &Path) -> std::io::Result<Bytes> {
    EARLIER_HANDLER.get_or_init(install_handler);
    // SAFETY: its bytes are only read as numbers, and a load fails if the file has changed.
    let mapping = Mapping(unsafe { Mmap::map(&std::fs::File::open(path)?)? });
    MAPPED.lock().push(mapping.addresses());
    Ok(Bytes::from_owner(mapping))
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid action, and `on_fault` has the signature that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        let mut earlier = std::mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

/// The access that has faulted is made again when this returns.
extern "C" fn on_fault(_: c_int, about: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel gives a valid `siginfo_t`.
    let address = unsafe { (*about).si_addr() }.addr();
    let mapping = MAPPED.lock().iter().find(|addresses| addresses.contains(&address)).cloned();
    let is_mended = mapping.is_some_and(|addresses| {
        FAULTS.fetch_add(1, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let start = addresses.start as *mut c_void;
        // SAFETY: it replaces only this mapping, which the faulting thread keeps alive.
        let zeros = unsafe { libc::mmap(start, addresses.len(), libc::PROT_READ, flags, -1, 0) };
        zeros != libc::MAP_FAILED
    });
    if let Some(earlier) = EARLIER_HANDLER.get().filter(|_| !is_mended) {
        // SAFETY: it is the action that `sigaction` gave.
        unsafe { libc::sigaction(libc::SIGBUS, earlier, std::ptr::null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_short_reads_as_zeros_and_is_counted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, vec![7; 1 << 20]).unwrap();
        let bytes = map_file(file.path()).unwrap();
        let before = mapping_faults();
        file.as_file().set_len(10).unwrap();
        assert_eq!(std::hint::black_box(&bytes)[500_000], 0);
        assert!(mapping_faults() > before);
    }
}

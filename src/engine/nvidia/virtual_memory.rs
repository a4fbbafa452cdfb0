//! A range of a GPU's addresses that never moves, and takes memory only as it is needed.

use std::ffi::c_int;

use super::driver::{Context, check};
use crate::{library::library, options::Result};

const PINNED: c_int = 1;
const ON_DEVICE: c_int = 1;
const READ_AND_WRITE: c_int = 3;

#[repr(C)]
#[derive(Default)]
struct Properties {
    kind: c_int,
    handle_kinds: c_int,
    location_kind: c_int,
    device: c_int,
    unused: [u64; 2],
}

#[repr(C)]
struct Access {
    location_kind: c_int,
    device: c_int,
    flags: c_int,
}

library! {
    "libcuda.so.1", check,
    fn cuMemGetAllocationGranularity(page: &mut usize, properties: &Properties, option: c_int);
    fn cuMemAddressReserve(start: &mut usize, size: usize, alignment: usize, hint: usize, flags: u64);
    fn cuMemAddressFree(start: usize, size: usize);
    fn cuMemCreate(memory: &mut u64, size: usize, properties: &Properties, flags: u64);
    fn cuMemRelease(memory: u64);
    fn cuMemMap(start: usize, size: usize, offset: usize, memory: u64, flags: u64);
    fn cuMemUnmap(start: usize, size: usize);
    fn cuMemSetAccess(start: usize, size: usize, access: &Access, count: usize);
}

pub struct Reservation {
    context: Context,
    pub start: usize,
    size: usize,
    page: usize,
    /// Where each piece of memory ends.
    ends: Vec<usize>,
}

fn properties(context: Context) -> Properties {
    let device = context.device;
    Properties { kind: PINNED, location_kind: ON_DEVICE, device, ..Properties::default() }
}

impl Reservation {
    pub fn new(context: Context, size: usize) -> Result<Self> {
        let mut page = 0;
        let mut start = 0;
        // SAFETY: each only writes its first argument.
        context.enter(|| unsafe {
            cuMemGetAllocationGranularity(&mut page, &properties(context), 0)?;
            cuMemAddressReserve(&mut start, size.next_multiple_of(page), 0, 0, 0)
        })?;
        Ok(Self { context, start, size: size.next_multiple_of(page), page, ends: Vec::new() })
    }

    /// Puts memory behind its first bytes.
    pub fn commit(&mut self, bytes: usize) -> Result<()> {
        let committed = self.ends.last().copied().unwrap_or(0);
        let end = bytes.next_multiple_of(self.page).min(self.size);
        if end <= committed {
            return Ok(());
        }
        let start = self.start + committed;
        let size = end - committed;
        let access =
            Access { location_kind: ON_DEVICE, device: self.context.device, flags: READ_AND_WRITE };
        let mut memory = 0;
        // SAFETY: the range is reserved and unmapped. Released memory lives on while it is mapped.
        self.context.enter(|| unsafe {
            cuMemCreate(&mut memory, size, &properties(self.context), 0)?;
            let outcome = cuMemMap(start, size, 0, memory, 0);
            cuMemRelease(memory).and(outcome)?;
            cuMemSetAccess(start, size, &access, 1).inspect_err(|_| _ = cuMemUnmap(start, size))
        })?;
        self.ends.push(end);
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        _ = self.context.synchronize();
        // SAFETY: nothing is running that could use it, and each piece is unmapped once.
        _ = self.context.enter(|| unsafe {
            for (begin, end) in std::iter::once(&0).chain(&self.ends).zip(&self.ends) {
                cuMemUnmap(self.start + begin, end - begin)?;
            }
            cuMemAddressFree(self.start, self.size)
        });
    }
}

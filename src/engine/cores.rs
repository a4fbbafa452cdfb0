//! The CPU's cores, and the part of a device that one thread commands.

use std::sync::Arc;

use berth_core::device::{Device, DeviceId};

/// Where one copy of a model, or one shard of it, runs.
#[derive(Clone)]
pub struct DeviceSlot {
    pub device_id: DeviceId,
    /// How many threads one operation may use.
    pub threads: usize,
    /// Empty for any.
    pub cores: Arc<[usize]>,
}

impl DeviceSlot {
    pub fn whole(device: Device, threads: usize) -> Self {
        Self { device_id: DeviceId::Whole(device), threads, cores: Arc::default() }
    }

    pub fn device(&self) -> Device {
        self.device_id.device()
    }

    /// Keeps a process, or for 0 this thread, on these cores. The threads that it starts follow.
    pub fn confine(&self, id: u32) {
        if self.cores.is_empty() {
            return;
        }
        // SAFETY: a set is plain bits, and these cores came from one.
        let status = unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            self.cores.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
            libc::sched_setaffinity(id as libc::pid_t, size_of_val(&set), &set)
        };
        if status != 0 {
            let error = std::io::Error::last_os_error();
            tracing::warn!("{} is not kept to its cores: {error}", self.device_id);
        }
    }
}

/// Those that the process may use. A socket's stand together, and so do a physical core's.
pub fn allowed_cores() -> Vec<usize> {
    // SAFETY: a set is plain bits, and is read only within its size.
    let mut cores: Vec<usize> = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(libc::getpid(), size_of_val(&set), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &set)).collect()
    };
    cores.sort_by_cached_key(|core| {
        ["physical_package_id", "core_id"].map(|name| {
            let path = format!("/sys/devices/system/cpu/cpu{core}/topology/{name}");
            std::fs::read_to_string(path).ok()?.trim().parse::<i64>().ok()
        })
    });
    cores
}

//! Where a model is asked to run.

use berth_core::device::{Device, DeviceId};

use crate::values::{self, Parsed};

/// How many shards a decoder is split into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Degree {
    Exactly(usize),
    /// One for each of its devices.
    Max,
}

const MAX_SITES: usize = 256;

pub(super) fn device_ids(text: &str) -> Parsed<Vec<DeviceId>> {
    let device_id = |name: &str| match name.split_once(':').unwrap_or((name, "")) {
        ("cpu", "") => Some(DeviceId::Whole(Device::Cpu)),
        ("cuda", "") => Some(DeviceId::Whole(Device::Cuda(0))),
        ("cpu", index) => index.parse().ok().map(DeviceId::CpuLane),
        ("cuda", index) => index.parse().ok().map(|index| DeviceId::Whole(Device::Cuda(index))),
        _ => None,
    };
    let device_ids: Option<Vec<_>> =
        text.to_lowercase().split(',').map(str::trim).map(device_id).collect();
    let device_ids = device_ids.filter(|device_ids| device_ids.len() <= MAX_SITES);
    let device_ids = device_ids.ok_or("give cpu, cpu:N or cuda:N, or a list of them")?;
    match device_ids.iter().all(|device_id| {
        device_id.device().gpu().is_some() == device_ids[0].device().gpu().is_some()
    }) {
        true => Ok(device_ids),
        false => Err("a model runs on GPUs or on the CPU, and not on both".into()),
    }
}

pub(super) fn degree(text: &str) -> Parsed<Degree> {
    match values::count(text) {
        Ok(count @ ..=MAX_SITES) => Ok(Degree::Exactly(count)),
        _ if text.eq_ignore_ascii_case("max") => Ok(Degree::Max),
        _ => Err(format!("give a whole number from 1 to {MAX_SITES}, or max")),
    }
}

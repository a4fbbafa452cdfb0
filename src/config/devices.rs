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

const MAX_DEVICES: usize = 256;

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
    let device_ids = device_ids.filter(|device_ids| device_ids.len() <= MAX_DEVICES);
    let device_ids = device_ids.ok_or("give cpu, cpu:N or cuda:N, or a list of them")?;
    let is_gpu = |device_id: &DeviceId| device_id.device().gpu().is_some();
    if device_ids.iter().any(is_gpu) && !device_ids.iter().all(is_gpu) {
        return Err("a model runs on GPUs or on the CPU, and not on both".into());
    }
    Ok(device_ids)
}

pub(super) fn degree(text: &str) -> Parsed<Degree> {
    match values::count(text) {
        Ok(count @ ..=MAX_DEVICES) => Ok(Degree::Exactly(count)),
        _ if text.eq_ignore_ascii_case("max") => Ok(Degree::Max),
        _ => Err(format!("give a whole number from 1 to {MAX_DEVICES}, or max")),
    }
}

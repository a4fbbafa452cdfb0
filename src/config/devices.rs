//! Where a model is asked to run.

use std::fmt;

use super::values::{self, Parsed};

/// Where tensors live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Device {
    Cpu,
    Cuda(u8),
}

/// An entry of `devices`: a whole device, or one of the CPU's lanes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Site {
    Whole(Device),
    CpuLane(u8),
}

/// How many shards a decoder is split into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Degree {
    Exactly(usize),
    /// One for each of its devices.
    Max,
}

impl Device {
    pub fn gpu(self) -> Option<u8> {
        if let Self::Cuda(index) = self { Some(index) } else { None }
    }
}

impl Site {
    pub fn device(self) -> Device {
        if let Self::Whole(device) = self { device } else { Device::Cpu }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(index) => write!(formatter, "cuda:{index}"),
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(device) => device.fmt(formatter),
            Self::CpuLane(index) => write!(formatter, "cpu:{index}"),
        }
    }
}

const MAX_SITES: usize = 256;

pub(super) fn sites(text: &str) -> Parsed<Vec<Site>> {
    let site = |name: &str| match name.split_once(':').unwrap_or((name, "")) {
        ("cpu", "") => Some(Site::Whole(Device::Cpu)),
        ("cuda", "") => Some(Site::Whole(Device::Cuda(0))),
        ("cpu", index) => index.parse().ok().map(Site::CpuLane),
        ("cuda", index) => index.parse().ok().map(|index| Site::Whole(Device::Cuda(index))),
        _ => None,
    };
    let sites: Option<Vec<_>> = text.to_lowercase().split(',').map(str::trim).map(site).collect();
    let sites = sites.filter(|sites| sites.len() <= MAX_SITES);
    let sites = sites.ok_or("give cpu, cpu:N or cuda:N, or a list of them")?;
    match sites
        .iter()
        .all(|site| site.device().gpu().is_some() == sites[0].device().gpu().is_some())
    {
        true => Ok(sites),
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

//! Where a model runs.

use std::fmt;

/// Where tensors live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Device {
    Cpu,
    Cuda(u8),
}

/// An entry of `devices`: a whole device, or one of the CPU's lanes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DeviceId {
    Whole(Device),
    CpuLane(u8),
}

impl Device {
    pub fn gpu(self) -> Option<u8> {
        if let Self::Cuda(index) = self { Some(index) } else { None }
    }
}

impl DeviceId {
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

impl fmt::Display for DeviceId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(device) => device.fmt(formatter),
            Self::CpuLane(index) => write!(formatter, "cpu:{index}"),
        }
    }
}

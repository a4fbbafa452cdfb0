//! Where a model runs.

use derive_more::Display;

/// Where tensors live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display)]
pub enum Device {
    #[display("cpu")]
    Cpu,
    #[display("cuda:{_0}")]
    Cuda(u8),
}

/// An entry of `devices`: a whole device, or one of the CPU's lanes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display)]
pub enum DeviceId {
    Whole(Device),
    #[display("cpu:{_0}")]
    CpuLane(u8),
}

/// Whether a checkpoint on a GPU runs on berth's own kernels, or on libtorch's alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GpuKernels {
    /// What has been seen to work on GPUs.
    Auto,
    /// Those that agree with libtorch on that GPU.
    On,
    Off,
    /// As `On`, but compiled as C++ and run on a CPU, slowly.
    Emulated,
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

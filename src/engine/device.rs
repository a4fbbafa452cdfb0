//! Finds the GPUs, and says why when one cannot be used.

use std::{
    ffi::{CStr, c_char, c_int, c_uint},
    sync::LazyLock,
};

use berth_core::{bad_input, device::Device, error::Result};

use crate::{Fault, library::open_for_good, nvidia::driver::Context};

enum Gpus {
    Absent(String),
    Unusable(String),
    Usable { count: c_int, driver_cuda: c_int },
}

static GPUS: LazyLock<Gpus> = LazyLock::new(find_gpus);

const USE_THE_CPU: &str = "to serve on the CPU, set --devices cpu";

/// Empty if there is none, and an error if they cannot be used.
pub fn every_gpu() -> Result<Vec<Device>> {
    let count = match &*GPUS {
        Gpus::Absent(_) => 0,
        Gpus::Unusable(_) => 1,
        Gpus::Usable { count, .. } => u8::try_from(*count).unwrap_or(u8::MAX),
    };
    (0..count).map(|index| check_gpu(index).map(|()| Device::Cuda(index))).collect()
}

/// Call this for every model before any is loaded: libtorch looks for CUDA only once.
pub fn check_gpu(index: u8) -> Result<()> {
    let device = Device::Cuda(index);
    let unusable = || bad_input!("a GPU is present, but {device} cannot be used");
    match &*GPUS {
        Gpus::Absent(why) => Err(bad_input!("a GPU was asked for, but there is none")
            .advise(why)
            .advise("give the process a GPU (docker run --gpus all), or run on the CPU: drop --require-gpu, and any GPU in --devices")),
        Gpus::Unusable(why) => Err(unusable().advise(why).advise(USE_THE_CPU)),
        Gpus::Usable { count, .. } if c_int::from(index) >= *count => {
            Err(bad_input!("{device} was asked for, but the last GPU is cuda:{}", count - 1))
        }
        Gpus::Usable { driver_cuda, .. } => run_a_kernel(device).map_err(|fault| {
            let driver = format!("{}.{}", driver_cuda / 1000, driver_cuda % 1000 / 10);
            unusable()
                .advise(fault)
                .advise(format!("the driver supports CUDA {driver}; CUDA 13 needs driver 580 and a Turing or newer GPU"))
                .advise(USE_THE_CPU)
        }),
    }
}

pub(super) fn to_tch(device: Device) -> tch::Device {
    device.gpu().map_or(tch::Device::Cpu, |index| tch::Device::Cuda(index.into()))
}

/// Finds out whether a fault has left a GPU unable to run anything.
pub(super) fn diagnose(device: Device, fault: Fault) -> Fault {
    let is_lost = || run_a_kernel(device).is_err_and(|again| again != Fault::OutOfMemory);
    if device != Device::Cpu && is_lost() { Fault::DeviceLost(fault.to_string()) } else { fault }
}

/// The bytes that are free on a GPU which [`check_gpu`] has accepted.
pub fn free_gpu_memory(index: u8) -> Option<u64> {
    Context::of(index.into()).and_then(Context::free_memory).ok().map(|free| free as u64)
}

fn run_a_kernel(device: Device) -> Result<(), Fault> {
    let ones = tch::Tensor::f_ones([1], (tch::Kind::Float, to_tch(device)))?;
    ones.f_double_value(&[0])?;
    Ok(())
}

fn find_gpus() -> Gpus {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES");
    if matches!(visible.as_deref(), Ok("" | "-1")) {
        return Gpus::Absent("CUDA_VISIBLE_DEVICES hides every GPU".into());
    }
    let (count, driver_cuda) = match ask_the_driver() {
        Ok(found) => found,
        Err(why) if has_gpu_device_file() => return Gpus::Unusable(why),
        Err(why) => return Gpus::Absent(why),
    };
    // The linker drops libtorch's CUDA half, so that one binary serves with and without it.
    match open_for_good("libtorch_cuda.so") {
        Ok(_) => Gpus::Usable { count, driver_cuda },
        Err(why) => Gpus::Unusable(format!(
            "this libtorch has no CUDA ({why}); `make build FLAVOUR=cuda` fetches one that has"
        )),
    }
}

fn has_gpu_device_file() -> bool {
    std::fs::read_dir("/dev").into_iter().flatten().flatten().any(|entry| {
        let name = entry.file_name();
        let index = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        index.is_some_and(|index| index.parse::<u32>().is_ok())
    })
}

/// The number of GPUs, and the newest CUDA version that the driver supports.
fn ask_the_driver() -> Result<(c_int, c_int), String> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    type Explain = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;

    let driver = open_for_good("libcuda.so.1").map_err(|why| format!("no NVIDIA driver: {why}"))?;
    let incomplete = |error| format!("the NVIDIA driver is incomplete: {error}");
    let mut count = 0;
    let mut version = 0;
    // SAFETY: these are the signatures of the CUDA driver API, whose error texts are static.
    unsafe {
        let status = driver.get::<Init>("cuInit").map_err(incomplete)?(0);
        if status != 0 {
            let mut text = std::ptr::null();
            driver.get::<Explain>("cuGetErrorString").map_err(incomplete)?(status, &mut text);
            let text = if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) };
            return Err(format!("the NVIDIA driver says: {}", text.to_string_lossy()));
        }
        driver.get::<Query>("cuDeviceGetCount").map_err(incomplete)?(&mut count);
        driver.get::<Query>("cuDriverGetVersion").map_err(incomplete)?(&mut version);
    }
    if count > 0 { Ok((count, version)) } else { Err("the NVIDIA driver finds no GPU".into()) }
}

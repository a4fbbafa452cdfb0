//! Runs models. The only crate that names tch.

#![allow(unsafe_code)]

mod all_reduce;
mod attend;
mod coded;
mod compiled;
mod cores;
mod cpu;
mod cuda;
mod decoder;
mod delta_net;
mod device;
mod download;
mod encoder;
mod fault;
mod fork;
mod forward;
mod heap;
#[cfg(test)]
mod kernel_tests;
mod kv_cache;
mod lane;
mod layer;
mod library;
mod lora;
mod matrix;
mod meter;
mod mlp;
mod module;
mod narrow;
mod nvidia;
mod onnx;
mod options;
mod packet;
mod pass;
mod pointwise;
mod precision;
mod rotation;
mod sampling;
mod script;
mod segments;
mod shim;
mod shim_gpu;
mod stacks;
mod stages;
mod torchvision;
mod tower;
mod transfer;
mod uncached;
mod weights;

pub use compiled::CompiledModule;
pub use cores::{DeviceSlot, allowed_cores};
pub use decoder::{Decoder, Pending};
pub use device::{check_gpu, every_gpu, free_gpu_memory};
pub use encoder::{Encoder, Matrix, Outputs, Sequence};
pub use fault::Fault;
pub use fork::crashes_in_fork;
pub use forward::Forward;
pub use heap::return_memory;
pub use lane::{Lane, Step, Task};
pub use meter::metered;
pub use module::{Argument, Container, Module, Parameter, ScriptFacts, Slot};
pub use onnx::OnnxModule;
pub use precision::Precision;
pub use script::ScriptModule;
pub use weights::{Adaptable, Changes};

/// Call this first, while the process has one thread.
pub fn prepare() {
    heap::prepare();
    meter::install();
    // TF32 convolutions are off by 1e-3, and by a different amount at each batch size. libtorch's
    // own switch is not enough, because a trace fixes its value in each convolution.
    const TF32: (&str, &str) = ("NVIDIA_TF32_OVERRIDE", "0");
    for (name, value) in [TF32, ("ORT_DISABLE_TELEMETRY", "1")] {
        if std::env::var_os(name).is_none() {
            // SAFETY: no other thread can be reading the environment yet.
            unsafe { std::env::set_var(name, value) }
        }
    }
}

/// For the pools that libtorch shares among all threads.
pub fn limit_threads(count: usize) {
    tch::set_num_threads(count as i32);
}

/// Ends the process without libtorch's destructors, which crash while a lane is still running.
pub fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

//! Runs models. The only code that names tch or holds `unsafe`.

#![allow(unsafe_code)]

mod compiled;
mod cores;
mod decoder;
mod device;
mod encoder;
mod fault;
mod heap;
mod kernels;
mod lane;
mod layer;
mod lora;
mod matrix;
mod peers;
mod rehearsal;
mod script;
mod segments;
mod shim;
mod transfer;
mod weights;

pub use compiled::CompiledModule;
pub use cores::{Seat, allowed_cores};
pub use decoder::{Decoder, Logits};
pub use device::{check_gpu, every_gpu, free_gpu_memory};
pub use encoder::{Encoder, Matrix, Sequence};
pub use fault::Fault;
pub use heap::return_memory;
pub use lane::{Lane, Step, Task};
pub use matrix::Precision;
pub use rehearsal::rehearse_panic;
pub use script::{Argument, Container, Module, Parameter, ScriptFacts, ScriptModule, Slot};
pub use weights::{Adaptable, Changes, Weights};

/// A file's bytes, read from disk as they are touched.
pub fn map_file(path: &std::path::Path) -> std::io::Result<bytes::Bytes> {
    // SAFETY: a checkpoint is mapped only while it loads, and must not be rewritten meanwhile.
    let map = unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?)? };
    Ok(bytes::Bytes::from_owner(map))
}

/// Call this first, while the process has one thread.
pub fn prepare() {
    heap::prepare();
    // TF32 convolutions are off by 1e-3, and by a different amount at each batch size. libtorch's
    // own switch is not enough, because a trace fixes its value in each convolution.
    const TF32: &str = "NVIDIA_TF32_OVERRIDE";
    if std::env::var_os(TF32).is_none() {
        // SAFETY: no other thread can be reading the environment yet.
        unsafe { std::env::set_var(TF32, "0") }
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

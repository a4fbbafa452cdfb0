//! Safe wrappers of `shim_gpu.cpp`.

use std::ffi::c_void;

use berth_checkpoint::spec::Window;
use tch::Tensor;

use crate::{
    Fault,
    shim::{Sink, gather},
};

#[repr(C)]
struct Sequences {
    starts: *const c_void,
    longest: i64,
}

unsafe extern "C" {
    pub safe fn berth_prepare_attention();
    pub safe fn berth_empty_gpu_cache();
    fn berth_pin(plain: *const c_void, sink: Sink);
    fn berth_upload(source: *const c_void, gpu: i32, sink: Sink);
    fn berth_copy(source: *const c_void, target: *const c_void, sink: Sink);
    fn berth_upload_beside(source: *const c_void, gpu: i32, sink: Sink);
    fn berth_flash_attention(
        inputs: &[*const c_void; 3],
        queries: Sequences,
        keys: Sequences,
        before: i64,
        after: i64,
        scale: f64,
        sink: Sink,
    );
}

fn raw(tensor: &Tensor) -> *const c_void {
    tensor.as_ptr().cast()
}

fn sent_tensor(call: impl FnOnce(Sink)) -> Result<Tensor, Fault> {
    let tensor = gather(call)?.1.pop().and_then(|event| event.tensor);
    tensor.ok_or_else(|| Fault::Rejected("libtorch gave no tensor".into()))
}

/// A copy in pinned memory.
pub fn pin(plain: &Tensor) -> Result<Tensor, Fault> {
    // SAFETY: the tensor is alive.
    sent_tensor(|sink| unsafe { berth_pin(raw(plain), sink) })
}

/// The host does not wait if the source is pinned, and must then leave it unchanged.
pub fn upload(source: &Tensor, device: tch::Device) -> Result<Tensor, Fault> {
    let tch::Device::Cuda(gpu) = device else { return Ok(source.shallow_clone()) };
    // SAFETY: the tensor is alive.
    sent_tensor(|sink| unsafe { berth_upload(raw(source), gpu as i32, sink) })
}

/// As [`upload`], into a tensor that is already there.
pub fn copy(source: &Tensor, target: &Tensor) -> Result<(), Fault> {
    // SAFETY: both are alive.
    gather(|sink| unsafe { berth_copy(raw(source), raw(target), sink) }).map(drop)
}

/// On a stream of its own, so that it overlaps the GPU's other work. The host waits for it.
pub fn upload_beside(source: &Tensor, gpu: u8) -> Result<Tensor, Fault> {
    // SAFETY: the tensor is alive.
    sent_tensor(|sink| unsafe { berth_upload_beside(raw(source), gpu.into(), sink) })
}

/// Sequences that lie one after another.
pub struct Ragged {
    /// Where each starts, and where the last ends, in 32 bits.
    pub starts: Tensor,
    pub longest: usize,
}

/// The inputs are queries, keys and values, and `sequences` are those of the first two.
pub fn flash_attention(
    inputs: [&Tensor; 3],
    sequences: &[Ragged; 2],
    window: Window,
    scale: f64,
) -> Result<Tensor, Fault> {
    let [queries, keys] = sequences.each_ref().map(|Ragged { starts, longest }| Sequences {
        starts: raw(starts),
        longest: *longest as i64,
    });
    let [before, after] =
        [window.before, window.after].map(|side| i32::try_from(side).unwrap_or(-1).into());
    // SAFETY: all the tensors are alive.
    sent_tensor(|sink| unsafe {
        berth_flash_attention(&inputs.map(raw), queries, keys, before, after, scale, sink)
    })
}

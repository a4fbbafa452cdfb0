//! What runs kernels: a GPU, or a CPU that stands in for one.

use std::{ffi::CStr, mem::MaybeUninit};

use tch::Tensor;

use crate::options::Result;

/// A compiled kernel, which stays loaded.
pub type Function = usize;

/// Launches that were recorded, and run again at each call.
pub type Graph = Box<dyn Fn() -> Result<()> + Send>;

pub type Work<'a> = &'a mut dyn FnMut() -> Result<()>;

/// Its work is in order with libtorch's on the same device.
pub trait Launcher: Send + Sync {
    fn compile(&self, source: &str, name: &CStr) -> Result<Function>;

    /// # Safety
    /// `arguments` are the bytes of the kernel's one parameter, and all that the kernel reaches
    /// through them is there whenever it runs.
    unsafe fn launch(
        &self,
        function: Function,
        grid: [u32; 3],
        threads: u32,
        arguments: &[MaybeUninit<u8>],
    ) -> Result<()>;

    /// `y = x · weightᵀ + bias`.
    ///
    /// # Safety
    /// All are contiguous, of one type, on this device and of sizes that fit, and each starts where
    /// an allocation does.
    unsafe fn multiply(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        y: &Tensor,
    ) -> Result<()>;

    /// Records what `work` launches and multiplies. It must give libtorch nothing to do.
    fn capture(&self, work: Work<'_>) -> Result<Graph>;

    /// Two pieces of work that may run at the same time. Only the second may multiply.
    fn side_by_side(&self, first: Work<'_>, second: Work<'_>) -> Result<()> {
        first().and_then(|()| second())
    }
}

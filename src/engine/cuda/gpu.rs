//! Runs kernels on a GPU.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_int},
    mem::MaybeUninit,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tch::Tensor;

use super::launcher::{Function, Graph, Launcher, Work};
use crate::{
    nvidia::{
        cublas::Cublas,
        driver::{Context, DEFAULT_STREAM, Stream},
        nvrtc,
    },
    options::Result,
};

/// By GPU and source, for every model of the process.
static COMPILED: Mutex<BTreeMap<(c_int, String), Function>> = Mutex::new(BTreeMap::new());

pub struct Gpu {
    context: Context,
    cublas: Mutex<Cublas>,
    /// The default stream cannot be captured.
    captured: Stream,
    side: Stream,
    /// The stream that work goes to.
    current: AtomicUsize,
}

impl Gpu {
    pub fn new(index: usize) -> Result<Self> {
        let context = Context::of(index)?;
        Ok(Self {
            context,
            cublas: Mutex::new(Cublas::new(context, tch::Device::Cuda(index))?),
            captured: Stream::new(context)?,
            side: Stream::new(context)?,
            current: AtomicUsize::new(DEFAULT_STREAM),
        })
    }

    fn on(&self, stream: &Stream, work: Work<'_>) -> Result<()> {
        let before = self.current.swap(stream.handle, Relaxed);
        let outcome = work();
        self.current.store(before, Relaxed);
        outcome
    }
}

impl Launcher for Gpu {
    fn compile(&self, source: &str, name: &CStr) -> Result<Function> {
        let key = (self.context.device, source.to_owned());
        if let Some(&function) = COMPILED.lock().get(&key) {
            return Ok(function);
        }
        let function =
            self.context.load(&nvrtc::compile(source, self.context.capability)?, name)?;
        COMPILED.lock().insert(key, function);
        Ok(function)
    }

    unsafe fn launch(
        &self,
        function: Function,
        grid: [u32; 3],
        threads: u32,
        arguments: &[MaybeUninit<u8>],
    ) -> Result<()> {
        let stream = self.current.load(Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.context.launch(function, grid, threads, arguments.as_ptr().cast(), stream) }
    }

    unsafe fn multiply(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        y: &Tensor,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.cublas.lock().multiply(x, weight, bias, y, self.current.load(Relaxed)) }
    }

    fn capture(&self, work: Work<'_>) -> Result<Graph> {
        let graph = self.captured.capture(|| self.on(&self.captured, work))?;
        // SAFETY: whoever launched each kernel has promised that its memory is there whenever it runs.
        Ok(Box::new(move || unsafe { graph.launch() }))
    }

    /// Only within a graph, where the two streams' waits cost the host nothing.
    fn side_by_side(&self, first: Work<'_>, second: Work<'_>) -> Result<()> {
        if self.current.load(Relaxed) == DEFAULT_STREAM {
            return first().and_then(|()| second());
        }
        self.side.follow(&self.captured)?;
        self.on(&self.side, first)?;
        second()?;
        self.captured.follow(&self.side)
    }
}

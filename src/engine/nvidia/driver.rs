//! The CUDA driver: contexts, kernels, streams and graphs.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::{CStr, c_char, c_int, c_uint, c_void},
};

use parking_lot::Mutex;

use crate::{Fault, library::library, options::Result};

/// A pointer that only the driver follows, from any thread.
pub type Handle = usize;

/// libtorch's own, in every thread.
pub const DEFAULT_STREAM: Handle = 0;

const OUT_OF_MEMORY: c_int = 2;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;
const NON_BLOCKING: c_uint = 1;
const CAPTURE_THIS_THREAD: c_int = 1;
const DISABLE_TIMING: c_uint = 2;
const PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;

#[repr(C)]
struct LaunchConfig {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: c_uint,
}

#[repr(C)]
struct LaunchAttribute {
    id: c_int,
    value: [u64; 8],
}

library! {
    "libcuda.so.1", check,
    fn cuDeviceGet(device: &mut c_int, index: c_int);
    fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: &mut Handle);
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    fn cuModuleLoadData(module: &mut Handle, image: *const u8);
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    fn cuLaunchKernelEx(config: &LaunchConfig, function: Handle, arguments: &*const c_void, extra: usize);
    fn cuStreamCreate(stream: &mut Handle, flags: c_uint);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    fn cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    fn cuEventCreate(event: &mut Handle, flags: c_uint);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuEventSynchronize(event: Handle);
    fn cuEventDestroy_v2(event: Handle);
    fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64);
    fn cuGraphDestroy(graph: Handle);
    fn cuGraphLaunch(executable: Handle, stream: Handle);
    fn cuGraphExecDestroy(executable: Handle);
}

library! {
    "libcuda.so.1", ignore,
    fn cuGetErrorString(status: c_int, text: &mut *const c_char);
}

fn ignore(_: &str, _: c_int) -> Result<()> {
    Ok(())
}

pub(super) fn check(function: &str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        OUT_OF_MEMORY => Err(Fault::OutOfMemory),
        _ => {
            let mut text = std::ptr::null();
            // SAFETY: the driver's texts are static, and it leaves null for a status that has none.
            let text = unsafe {
                cuGetErrorString(status, &mut text)?;
                if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
            };
            Err(Fault::Rejected(format!("{function} failed: {}", text.to_string_lossy())))
        }
    }
}

/// One GPU's primary context, which libtorch uses too.
#[derive(Clone, Copy)]
pub struct Context {
    handle: Handle,
    pub device: c_int,
    /// 90 for Hopper.
    pub capability: u32,
}

impl Context {
    pub fn of(index: usize) -> Result<Self> {
        static RETAINED: Mutex<BTreeMap<usize, Context>> = Mutex::new(BTreeMap::new());
        Ok(match RETAINED.lock().entry(index) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(Self::retain(index)?),
        })
    }

    fn retain(index: usize) -> Result<Self> {
        let mut handle = 0;
        let mut device = 0;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: each only writes its first argument.
        unsafe {
            cuDeviceGet(&mut device, index as c_int)?;
            cuDeviceGetAttribute(&mut major, CAPABILITY_MAJOR, device)?;
            cuDeviceGetAttribute(&mut minor, CAPABILITY_MINOR, device)?;
            cuDevicePrimaryCtxRetain(&mut handle, device)?;
        }
        Ok(Self { handle, device, capability: (10 * major + minor) as u32 })
    }

    /// Afterwards the thread has the GPU that libtorch left it with.
    pub fn enter<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained for good.
        unsafe { cuCtxPushCurrent_v2(self.handle) }?;
        let outcome = work();
        // SAFETY: it undoes the push above.
        unsafe { cuCtxPopCurrent_v2(&mut 0) }?;
        outcome
    }

    pub fn free_memory(self) -> Result<usize> {
        let mut free = 0;
        // SAFETY: it only writes its arguments.
        self.enter(|| unsafe { cuMemGetInfo_v2(&mut free, &mut 0) })?;
        Ok(free)
    }

    /// Waits for all that libtorch and the kernels have been given.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the default stream always exists.
        self.enter(|| unsafe { cuStreamSynchronize(DEFAULT_STREAM) })
    }

    /// A kernel of a CUBIN, which stays loaded.
    pub fn load(self, cubin: &[u8], name: &CStr) -> Result<Handle> {
        let mut module = 0;
        let mut function = 0;
        // SAFETY: a CUBIN holds its own length, and the driver copies it.
        self.enter(|| unsafe {
            cuModuleLoadData(&mut module, cubin.as_ptr())?;
            cuModuleGetFunction(&mut function, module, name.as_ptr())
        })?;
        Ok(function)
    }

    /// From Hopper on, the kernel must itself wait for the one before it.
    ///
    /// # Safety
    /// `arguments` is the kernel's one parameter, and all that the kernel reaches through it is there.
    pub unsafe fn launch(
        self,
        function: Handle,
        grid: [u32; 3],
        threads: u32,
        arguments: *const c_void,
        stream: Handle,
    ) -> Result<()> {
        let early = LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, value: [1; 8] };
        let config = LaunchConfig {
            grid,
            block: [threads, 1, 1],
            shared_bytes: 0,
            stream,
            attributes: &early,
            attribute_count: u32::from(self.capability >= 90),
        };
        // SAFETY: the caller's promise.
        self.enter(|| unsafe { cuLaunchKernelEx(&config, function, &arguments, 0) })
    }
}

/// A point in a stream's work.
pub struct Event {
    context: Context,
    handle: Handle,
}

impl Event {
    /// After all that the stream has been given so far.
    pub fn record(context: Context, stream: Handle) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the event is made before it is recorded.
        context.enter(|| unsafe {
            cuEventCreate(&mut handle, DISABLE_TIMING)?;
            let event = Self { context, handle };
            cuEventRecord(handle, stream).map(|()| event)
        })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.enter(|| unsafe { cuEventSynchronize(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed only here, which is allowed while it is awaited.
        _ = self.context.enter(|| unsafe { cuEventDestroy_v2(self.handle) });
    }
}

/// One that does not wait for the default stream, which other models go on using.
pub struct Stream {
    context: Context,
    pub handle: Handle,
}

impl Stream {
    pub fn new(context: Context) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it only writes its first argument.
        context.enter(|| unsafe { cuStreamCreate(&mut handle, NON_BLOCKING) })?;
        Ok(Self { context, handle })
    }

    /// What this stream is given next waits for what the other has been given so far.
    pub fn follow(&self, other: &Self) -> Result<()> {
        let event = Event::record(self.context, other.handle)?;
        // SAFETY: the stream and the event are alive.
        self.context.enter(|| unsafe { cuStreamWaitEvent(self.handle, event.handle, 0) })
    }

    /// What `work` gives this stream is recorded, and not run.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut graph = 0;
        let mut executable = 0;
        // SAFETY: the stream is alive, and the graph is destroyed once, after its last use.
        self.context.enter(|| unsafe {
            cuStreamBeginCapture_v2(self.handle, CAPTURE_THIS_THREAD)?;
            let outcome = work();
            let outcome = outcome.and(cuStreamEndCapture(self.handle, &mut graph));
            let outcome =
                outcome.and_then(|()| cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            _ = cuGraphDestroy(graph);
            outcome
        })?;
        Ok(Graph { context: self.context, executable })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is destroyed only here.
        _ = self.context.enter(|| unsafe { cuStreamDestroy_v2(self.handle) });
    }
}

pub struct Graph {
    context: Context,
    executable: Handle,
}

impl Graph {
    /// # Safety
    /// All that its kernels reach is still there.
    pub unsafe fn launch(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe { cuGraphLaunch(self.executable, DEFAULT_STREAM) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed only here. The driver lets a launch finish first.
        _ = self.context.enter(|| unsafe { cuGraphExecDestroy(self.executable) });
    }
}

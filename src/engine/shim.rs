//! Safe wrappers of `shim.cpp`.

use std::{
    ffi::{CString, c_char, c_void},
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr::NonNull,
};

use tch::Tensor;

use crate::Fault;

/// Mirrors `Tag` in `shim.h`. Only the shim makes these values.
#[allow(dead_code)]
#[repr(i32)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    Error,
    OutOfMemory,
    Unfit,
    Nothing,
    Tensor,
    List,
    Dict,
    Key,
    TensorParameter,
    SequenceParameter,
    DictParameter,
    OtherParameter,
    TracedInput,
    IndexLimit,
    TracedInTraining,
    Weights,
}

pub struct Event {
    pub tag: Tag,
    /// A length, a scalar type, a limit or a flag, by tag.
    pub number: i64,
    pub parameter: usize,
    pub text: String,
    pub tensor: Option<Tensor>,
}

#[repr(C)]
struct RawEvent {
    tag: Tag,
    number: i64,
    parameter: i64,
    text: *const u8,
    text_length: usize,
    tensor: *mut c_void,
}

#[repr(C)]
pub struct Sink {
    context: *mut c_void,
    receive: extern "C" fn(*mut c_void, &RawEvent),
}

#[repr(C)]
struct RawArgument {
    parameter: usize,
    key: *const u8,
    key_length: usize,
    tensor: *const c_void,
}

unsafe extern "C" {
    fn berth_script_load(path: *const c_char, gpu: i32, sink: Sink) -> *mut c_void;
    fn berth_script_traced_inputs(path: *const c_char, sink: Sink);
    fn berth_script_optimise(module: *const c_void, may_round: bool, sink: Sink) -> *mut c_void;
    fn berth_script_free(module: *mut c_void);
    fn berth_script_forward(module: *mut c_void, all: *const RawArgument, count: usize, sink: Sink);
    fn berth_package_load(
        path: *const c_char,
        name: *const c_char,
        gpu: i32,
        sink: Sink,
    ) -> *mut c_void;
    fn berth_package_free(package: *mut c_void);
    fn berth_package_run(
        package: *mut c_void,
        inputs: *const *const c_void,
        count: usize,
        sink: Sink,
    );
    pub safe fn berth_meter_allocations(count: extern "C" fn(isize) -> bool);
    pub safe fn berth_use_threads(count: i32);
    safe fn berth_inference_mode_enter() -> *mut c_void;
    fn berth_inference_mode_leave(guard: *mut c_void);
    fn berth_tensor_empty(
        kind: i32,
        shape: *const i64,
        rank: usize,
        is_for_gpu: bool,
        sink: Sink,
    ) -> *mut c_void;
}

/// Makes one call into the shim, and gathers what it sends.
pub fn gather<T>(call: impl FnOnce(Sink) -> T) -> Result<(T, Vec<Event>), Fault> {
    extern "C" fn receive(context: *mut c_void, raw: &RawEvent) {
        // SAFETY: `context` is `events` below, which nothing else touches during the call.
        let events = unsafe { &mut *context.cast::<Vec<Event>>() };
        // SAFETY: the shim keeps the text alive until this returns.
        let text = unsafe { std::slice::from_raw_parts(raw.text, raw.text_length) };
        // SAFETY: the shim keeps the tensor alive until this returns.
        let clone = || unsafe { Tensor::clone_from_ptr(raw.tensor.cast()) };
        let tensor = (!raw.tensor.is_null()).then(clone);
        let text = String::from_utf8_lossy(text).into_owned();
        let parameter = raw.parameter as usize;
        events.push(Event { tag: raw.tag, number: raw.number, parameter, text, tensor });
    }

    let mut events: Vec<Event> = Vec::new();
    let result = call(Sink { context: (&raw mut events).cast(), receive });
    match events.last() {
        Some(Event { tag: Tag::Error, text, .. }) => Err(Fault::from_libtorch(text)),
        Some(Event { tag: Tag::OutOfMemory, .. }) => Err(Fault::OutOfMemory),
        Some(Event { tag: Tag::Unfit, text, .. }) => Err(Fault::Unfit(text.clone())),
        _ => Ok((result, events)),
    }
}

fn c_path(path: &Path) -> Result<CString, Fault> {
    CString::new(path.as_os_str().as_bytes()).map_err(|error| Fault::Rejected(error.to_string()))
}

/// A `torch::jit::Module`.
pub struct Module(NonNull<c_void>);

// SAFETY: a module keeps nothing in the thread that loaded it. It is not `Sync`.
unsafe impl Send for Module {}

impl Module {
    pub fn load(path: &Path, gpu: Option<u8>) -> Result<(Self, Vec<Event>), Fault> {
        let path = c_path(path)?;
        let gpu = gpu.map_or(-1, i32::from);
        // SAFETY: `path` is a C string that outlives the call.
        let (module, events) =
            gather(|sink| unsafe { berth_script_load(path.as_ptr(), gpu, sink) })?;
        Ok((Self(NonNull::new(module).ok_or(Fault::OutOfMemory)?), events))
    }

    pub fn optimised(&self, may_round: bool) -> Result<Self, Fault> {
        // SAFETY: the module is alive.
        let (module, _) =
            gather(|sink| unsafe { berth_script_optimise(self.0.as_ptr(), may_round, sink) })?;
        Ok(Self(NonNull::new(module).ok_or(Fault::OutOfMemory)?))
    }

    /// Each argument is a parameter's index, a key within it, and a tensor.
    pub fn forward(&self, arguments: &[(usize, &str, Tensor)]) -> Result<Vec<Event>, Fault> {
        let raw = arguments.iter().map(|(parameter, key, tensor)| RawArgument {
            parameter: *parameter,
            key: key.as_ptr(),
            key_length: key.len(),
            tensor: tensor.as_ptr().cast(),
        });
        let raw: Vec<_> = raw.collect();
        // SAFETY: the module is alive, and `arguments` owns all that `raw` points to.
        let forward =
            |sink| unsafe { berth_script_forward(self.0.as_ptr(), raw.as_ptr(), raw.len(), sink) };
        Ok(gather(forward)?.1)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `load` or `optimised`, and is freed only here.
        unsafe { berth_script_free(self.0.as_ptr()) }
    }
}

/// A `torch::inductor::AOTIModelPackageLoader`.
pub struct Package(NonNull<c_void>);

// SAFETY: it keeps nothing in the thread that loaded it. It is not `Sync`.
unsafe impl Send for Package {}

impl Package {
    pub fn load(path: &Path, name: &str, gpu: Option<u8>) -> Result<(Self, Vec<Event>), Fault> {
        let path = c_path(path)?;
        let name = c_path(Path::new(name))?;
        let gpu = gpu.map_or(-1, i32::from);
        // SAFETY: both are C strings that outlive the call.
        let (package, events) =
            gather(|sink| unsafe { berth_package_load(path.as_ptr(), name.as_ptr(), gpu, sink) })?;
        Ok((Self(NonNull::new(package).ok_or(Fault::OutOfMemory)?), events))
    }

    /// # Safety
    /// The compiled code checks nothing: the inputs' number, types, shapes and strides must be
    /// those that it was compiled for.
    pub unsafe fn run(&self, inputs: &[Tensor]) -> Result<Vec<Event>, Fault> {
        let raw: Vec<*const c_void> = inputs.iter().map(|input| input.as_ptr().cast()).collect();
        // SAFETY: the package is alive, and `inputs` owns all that `raw` points to.
        let run =
            |sink| unsafe { berth_package_run(self.0.as_ptr(), raw.as_ptr(), raw.len(), sink) };
        Ok(gather(run)?.1)
    }
}

impl Drop for Package {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `berth_package_load`, and is freed only here.
        unsafe { berth_package_free(self.0.as_ptr()) }
    }
}

/// The tensors in these events have shapes, and no data to read.
pub fn traced_inputs(path: &Path) -> Result<Vec<Event>, Fault> {
    let path = c_path(path)?;
    // SAFETY: `path` is a C string that outlives the call.
    Ok(gather(|sink| unsafe { berth_script_traced_inputs(path.as_ptr(), sink) })?.1)
}

/// A contiguous CPU tensor whose bytes are not yet set.
pub fn empty_tensor(scalar_type: i32, shape: &[i64], is_for_gpu: bool) -> Result<Tensor, Fault> {
    // SAFETY: `shape` is read for its length only.
    let empty = |sink| unsafe {
        berth_tensor_empty(scalar_type, shape.as_ptr(), shape.len(), is_for_gpu, sink)
    };
    let (tensor, _) = gather(empty)?;
    // SAFETY: with no error it is a `new at::Tensor`, which is what tch owns and deletes.
    Ok(unsafe { Tensor::from_ptr(tensor.cast()) })
}

/// While it lives, this thread keeps no records for autograd.
pub struct InferenceMode(*mut c_void);

impl InferenceMode {
    pub fn enter() -> Self {
        Self(berth_inference_mode_enter())
    }
}

impl Drop for InferenceMode {
    fn drop(&mut self) {
        // SAFETY: the guard came from this thread, as the type is not `Send`, and is freed once.
        unsafe { berth_inference_mode_leave(self.0) }
    }
}

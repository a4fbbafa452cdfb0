//! Runs the kernels' own source on a CPU, so that they can be tested where there is no GPU.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_void},
    mem::MaybeUninit,
    process::Command,
};

use libloading::os::unix::Library;
use parking_lot::Mutex;
use tch::Tensor;

use super::launcher::{Function, Graph, Launcher, Work};
use crate::{Fault, options::Result};

type Entry = unsafe extern "C" fn(&[u32; 3], *const c_void);

/// By source. A kernel's state is static, so the lock is also held while one runs.
static COMPILED: Mutex<BTreeMap<String, Entry>> = Mutex::new(BTreeMap::new());

/// A load that a GPU would find misaligned is a trap. Unless they are hidden, two kernels' static
/// arrays of one name would be one array.
const FLAGS: &str = "-shared -fPIC -fvisibility=hidden -std=c++17 -O1 -fno-strict-aliasing -U_FORTIFY_SOURCE \
                     -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -DEMULATED";

#[derive(Default)]
pub struct Emulator {
    recording: Mutex<Option<Vec<Graph>>>,
}

impl Emulator {
    fn run(&self, work: Graph) -> Result<()> {
        let mut recording = self.recording.lock();
        let Some(recorded) = recording.as_mut() else { return work() };
        recorded.push(work);
        Ok(())
    }
}

fn build(source: &str, name: &CStr) -> Result<Entry, Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("emulation.h"), include_str!("kernels/emulation.h"))?;
    std::fs::write(folder.path().join("kernel.cpp"), source)?;
    let compiler = std::env::var_os("CXX").filter(|name| !name.is_empty()).unwrap_or("c++".into());
    let mut command = Command::new(&compiler);
    command.current_dir(&folder).args(FLAGS.split(' ')).args(["kernel.cpp", "-o", "kernel.so"]);
    let failure = |cause: String| {
        format!("the C++ compiler {compiler:?}, one program that CXX may name, failed: {cause}")
    };
    let output = command.output().map_err(|error| failure(error.to_string()))?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        return Err(failure(format!("{} {log}", output.status)).into());
    }
    // SAFETY: it has no initialisers, its entry has this type, and it is never closed.
    unsafe {
        let library = Box::leak(Box::new(Library::new(folder.path().join("kernel.so"))?));
        Ok(*library.get::<Entry>(name)?)
    }
}

impl Launcher for Emulator {
    fn compile(&self, source: &str, name: &CStr) -> Result<Function> {
        if let Some(&entry) = COMPILED.lock().get(source) {
            return Ok(entry as Function);
        }
        let entry = build(source, name).map_err(|error| Fault::Rejected(error.to_string()))?;
        COMPILED.lock().insert(source.to_owned(), entry);
        Ok(entry as Function)
    }

    unsafe fn launch(
        &self,
        function: Function,
        grid: [u32; 3],
        _: u32,
        arguments: &[MaybeUninit<u8>],
    ) -> Result<()> {
        let arguments = arguments.to_vec();
        self.run(Box::new(move || {
            let _alone = COMPILED.lock();
            // SAFETY: the function came from `compile`, and the rest is the caller's promise.
            unsafe {
                std::mem::transmute::<Function, Entry>(function)(&grid, arguments.as_ptr().cast())
            };
            Ok(())
        }))
    }

    unsafe fn multiply(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        y: &Tensor,
    ) -> Result<()> {
        let [x, weight, y] = [x, weight, y].map(Tensor::shallow_clone);
        let bias = bias.map(Tensor::shallow_clone);
        self.run(Box::new(move || {
            Ok(y.shallow_clone().f_copy_(&x.f_linear(&weight, bias.as_ref())?)?)
        }))
    }

    fn capture(&self, work: Work<'_>) -> Result<Graph> {
        *self.recording.lock() = Some(Vec::new());
        let outcome = work();
        let recorded = self.recording.lock().take().unwrap_or_default();
        outcome.map(|()| Box::new(move || recorded.iter().try_for_each(|each| each())) as Graph)
    }
}

//! Compiles CUDA C++. It needs no GPU, and where there is one it keeps its results on disk.

use std::ffi::{CString, c_char, c_int};

use super::driver::Handle;
use crate::{Fault, library::library, options::Result};

library! {
    "libnvrtc.so.13", check,
    fn nvrtcCreateProgram(program: &mut Handle, source: *const c_char, name: *const c_char, headers: c_int, texts: usize, names: usize);
    fn nvrtcDestroyProgram(program: &mut Handle);
    fn nvrtcCompileProgram(program: Handle, count: c_int, options: *const *const c_char);
    fn nvrtcGetProgramLogSize(program: Handle, size: &mut usize);
    fn nvrtcGetProgramLog(program: Handle, log: *mut u8);
    fn nvrtcGetCUBINSize(program: Handle, size: &mut usize);
    fn nvrtcGetCUBIN(program: Handle, cubin: *mut u8);
}

fn check(function: &str, status: c_int) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(Fault::Rejected(format!("{function} gave status {status}")))
    }
}

/// To machine code, since a driver cannot read the PTX of a newer NVRTC.
pub fn compile(source: &str, capability: u32) -> Result<Vec<u8>> {
    let c_string =
        |text: &str| CString::new(text).map_err(|error| Fault::Rejected(error.to_string()));
    let source = c_string(source)?;
    let architecture = c_string(&format!("--gpu-architecture=sm_{capability}"))?;
    let options = [architecture.as_ptr(), c"--std=c++17".as_ptr()];
    let mut program = 0;
    // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
    unsafe {
        nvrtcCreateProgram(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, 0, 0)?;
        let outcome = match nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr()) {
            Ok(()) => read(program, nvrtcGetCUBINSize, nvrtcGetCUBIN),
            Err(fault) => {
                read(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).and_then(|log| {
                    let log = String::from_utf8_lossy(&log);
                    Err(Fault::Rejected(format!("{fault}: {}", log.trim_end_matches(['\0', '\n']))))
                })
            }
        };
        nvrtcDestroyProgram(&mut program).and(outcome)
    }
}

/// # Safety
/// The program is alive, and `measure` gives the size of what `copy` writes.
unsafe fn read(
    program: Handle,
    measure: unsafe fn(Handle, &mut usize) -> Result<()>,
    copy: unsafe fn(Handle, *mut u8) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the caller's promise.
    unsafe {
        measure(program, &mut size)?;
        let mut bytes = vec![0; size];
        copy(program, bytes.as_mut_ptr()).map(|()| bytes)
    }
}

//! torchvision's operators, which detectors call. They are in a library of their own.

use std::{ffi::CStr, path::PathBuf};

use crate::library;

/// Loads them, if torchvision is installed beside the libtorch that is in use.
pub fn load() -> Option<()> {
    // They need its GPU parts too, which only this binary can find.
    library::open_for_good("libtorch.so").ok()?;
    let packages = libtorch()?.canonicalize().ok()?.ancestors().nth(3)?.to_owned();
    let files = ["_C_stable.so", "_C.so"].map(|name| packages.join("torchvision").join(name));
    let file = files.iter().find(|file| file.exists())?;
    let opened = library::open_for_good(file.to_str()?);
    opened.inspect_err(|why| tracing::warn!("torchvision cannot be loaded: {why}")).ok().map(drop)
}

/// The path of its CPU library.
fn libtorch() -> Option<PathBuf> {
    // SAFETY: it is only pointers, for which zero is a value.
    let mut found: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: both calls take any name or address, and a file's name lasts while it is loaded.
    unsafe {
        let function = libc::dlsym(libc::RTLD_DEFAULT, c"aoti_torch_device_type_cpu".as_ptr());
        let is_found = libc::dladdr(function, &mut found) != 0;
        is_found.then(|| CStr::from_ptr(found.dli_fname).to_string_lossy().into_owned().into())
    }
}

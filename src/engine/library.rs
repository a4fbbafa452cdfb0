//! Shared libraries that are opened at run time, so that the build needs none of them.

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

pub fn open_for_good(name: &str) -> Result<&'static Library, String> {
    // SAFETY: the libraries that are opened here are made to be loaded this way.
    match unsafe { Library::open(Some(name), RTLD_LAZY | RTLD_GLOBAL) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => {
            Err(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
        }
    }
}

/// Declares a library's functions, each of which returns a status. `$check` makes a result of that.
macro_rules! library {
    ($file:literal, $check:ident, $(fn $function:ident($($name:ident: $kind:ty),*);)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        unsafe fn $function($($name: $kind),*) -> Result<(), $crate::Fault> {
            type Function = unsafe extern "C" fn($($kind),*) -> std::ffi::c_int;
            static FOUND: std::sync::LazyLock<Result<Function, String>> = std::sync::LazyLock::new(|| {
                let library = $crate::library::open_for_good($file)?;
                // SAFETY: it is declared as the library's header has it.
                let found = unsafe { library.get::<Function>(stringify!($function)) };
                found.map(|found| *found).map_err(|_| concat!($file, " lacks ", stringify!($function)).into())
            });
            let function = FOUND.as_ref().map_err(|why| $crate::Fault::Rejected(why.clone()))?;
            // SAFETY: the caller keeps to the function's own rules.
            $check(stringify!($function), unsafe { function($($name),*) })
        }
    )*};
}

pub(crate) use library;

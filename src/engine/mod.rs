//! Runs models. The only code that names tch or holds `unsafe`.

#![allow(unsafe_code)]

mod device;
mod fault;
mod lane;
mod script;
mod shim;
mod transfer;

pub use device::choose_device;
pub use fault::Fault;
pub use lane::{Lane, Step, Task};
pub use script::{Argument, Container, Parameter, ScriptFacts, ScriptModule, Slot};

/// Ends the process without libtorch's destructors, which crash while a lane is still running.
pub fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

//! NVIDIA's libraries, each opened by the name under which libtorch has already loaded it. A search
//! could find a toolkit's copy, of another version.

pub mod cublas;
pub mod driver;
pub mod nvrtc;
pub mod virtual_memory;

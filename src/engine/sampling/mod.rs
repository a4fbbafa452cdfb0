//! Sampling without berth's kernel, and what the kernel shares with it.

pub mod check;
pub mod host;
pub mod libtorch;
pub mod results;

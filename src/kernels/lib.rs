//! The CPU's own code for what a model spends its time on, over plain slices of FP32. Each kernel
//! is written once for any width of vector, and runs on the threads that it is lent.

#![allow(unsafe_code)]

mod attention;
mod lanes;
mod low_rank;
mod packed;
mod pointwise;
mod product;
mod threads;
mod tile;

pub use attention::{Heads, Memory, Span, attend};
pub use lanes::Isa;
pub use low_rank::{LowRank, add_low_ranks};
pub use packed::{Packed, Storage};
pub use pointwise::{gate_with_silu, rms_norm, rotate};
pub use product::{Product, multiply};
pub use threads::use_thread_pool;

//! berth's own GPU kernels, and the pass through a model's blocks that is made of them.

pub mod blocks;
mod emulator;
mod gpu;
pub mod kernels;
pub mod launcher;
pub mod layout;
mod operands;
mod plain_block;
pub mod toolkit;

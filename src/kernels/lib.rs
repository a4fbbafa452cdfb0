//! The CPU's own code for what a model spends its time on, over plain slices. Each kernel is written
//! once for any width of vector, and gives a row the same bits whatever other rows it is given.

#![allow(unsafe_code)]
// Only x86 has a matrix unit.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod attention;
mod cache;
mod check;
mod coded;
mod delta_rule;
mod dense;
mod element;
mod isa;
mod layouts;
mod matrix_product;
mod packed;
mod pointwise;
mod product;
mod shared;
mod team;
mod tile;

pub use attention::{DistanceBias, Heads, Span, attend};
pub use cache::{BLOCK_TOKENS, Cache};
pub use check::best_isa;
pub use coded::{Code, CodedRow, Coding, Fine, RUN};
pub use delta_rule::{DeltaRule, Recurrence, States, recur};
pub use dense::{Dense, add_low_rank, multiply_dense};
pub use element::Float;
pub use isa::Isa;
pub use layouts::{Storage, rounding::largest};
pub use packed::{Packed, Packing};
pub use pointwise::{
    Activation, activate, add, add_scaled, clamp_gates, multiply_each, normalise, rotate, scale,
    soft_cap, sum_of_exponentials,
};
pub use product::multiply;
pub use shared::spread_rows;
pub use team::{spread, team_size, together};

//! Recorded requests, and how two replies to one of them differ.

mod adapter;
mod capture;
mod compare;
mod events;
mod labels;
mod plain;
mod reading;
mod recorded;
mod traffic;

pub use compare::{Comparison, Difference, Mismatch, Rules, compare};
pub use plain::as_line;
pub use reading::read_reply;
pub use recorded::{Body, Recorded};
pub use traffic::Traffic;

//! Decides what runs together, and when. Plain data and an injected clock: no tensors, no threads.

mod blocks;
mod queue;
#[cfg(test)]
mod sequence_tests;
mod sequences;
#[cfg(test)]
mod tests;

pub use blocks::Blocks;
pub use queue::{Limits, Next, Queue, Waiting};
pub use sequences::{Budget, Scheduler, Sequence};

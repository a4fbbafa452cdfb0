//! Decides what runs together, and when. Plain data and an injected clock: no tensors, no threads.

mod queue;
#[cfg(test)]
mod tests;

pub use queue::{Limits, Next, Queue, Waiting};

//! Decides what runs together, and when. Plain data and an injected clock: no tensors, no threads.

#[cfg(test)]
mod beam_tests;
mod beams;
mod blocks;
mod line;
mod pool;
mod prefix;
mod queue;
mod sequence;
#[cfg(test)]
mod sequence_tests;
mod sequences;
mod source;
mod states;
#[cfg(test)]
mod tests;

pub use blocks::Blocks;
pub use pool::Room;
pub use queue::{Limits, Next, Queue, Ticket, Waiting};
pub use sequence::Sequence;
pub use sequences::{Budget, Scheduler, sort_chunks};

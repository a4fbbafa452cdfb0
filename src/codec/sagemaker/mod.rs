//! The bodies of `/invocations`, as AWS's own containers read and write them.

pub mod generation;
pub mod tasks;

//! `berth compare`, `berth bench` and known answers, which all send requests over HTTP.

pub mod bench;
mod client;
pub mod compare;
mod findings;
pub mod known_answers;
mod latency;
mod load;
mod page;
mod plot;
mod source;
mod trial;

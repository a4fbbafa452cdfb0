//! What every dialect on HTTP is built from.

pub mod gate;
mod handled;
mod incoming;
pub mod openapi;
mod outgoing;
mod protocol;
mod routes;
mod streaming;

pub use handled::pass_on;
pub use incoming::{Gzip, Incoming};
pub use outgoing::{CONNECTION_HEADERS, Outgoing, json_reply, reason, usual_error};
pub use protocol::Protocol;
pub use routes::{Routes, about};
pub use streaming::generation_exchange;

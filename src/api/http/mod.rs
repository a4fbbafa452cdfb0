//! What every dialect on HTTP is built from.

mod by_name;
mod cors;
mod errors;
pub mod gate;
mod handled;
mod incoming;
pub mod openapi;
mod outgoing;
mod protocol;
mod routes;
mod streaming;

pub use by_name::{generate_by_name, perform_by_name, target_by_name};
pub use errors::{error_type, kserve_error, openai_error, usual_error};
pub use handled::pass_on;
pub use incoming::{Gzip, Incoming};
pub use outgoing::{CONNECTION_HEADERS, Outgoing, json_reply};
pub use protocol::{OTHER, Protocol};
pub use routes::{About, Routes, about};
pub use streaming::generation_exchange;

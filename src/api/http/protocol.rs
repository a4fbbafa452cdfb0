//! What a dialect says about the paths that are its own.

use actix_web::http::Method;
use berth_core::error::Error;
use serde_json::Value;

use super::errors::usual_error;

/// The flag says whether the model generates text.
pub type ErrorBody = fn(&Error, bool) -> Value;

#[derive(Clone, Copy)]
pub struct Protocol {
    /// Its label in the metrics and the log.
    pub name: &'static str,
    /// The first that claims a path has it, whether or not a route answers there.
    pub owns: fn(&Method, &str) -> bool,
    /// Health needs no key, and is neither logged nor counted.
    pub is_health: fn(&str) -> bool,
    pub error_body: ErrorBody,
    /// That body's name in `openapi.json`.
    pub error_schema: &'static str,
}

/// For a path that no dialect owns.
pub const OTHER: Protocol = Protocol {
    name: "other",
    owns: |_, _| true,
    is_health: |_| false,
    error_body: usual_error,
    error_schema: "SageMakerError",
};

//! The bodies of errors that several dialects share.

use berth_codec::openai;
use berth_core::error::{Error, Kind};
use serde_json::{Value, json};

use super::outgoing::status_code;

/// The words that go with its status, such as `Not Found`.
fn reason(error: &Error) -> &'static str {
    status_code(error.status()).canonical_reason().unwrap_or_default()
}

pub fn kserve_error(error: &Error, _: bool) -> Value {
    json!({"error": error.to_string()})
}

pub fn openai_error(error: &Error, _: bool) -> Value {
    let kind = openai::errors::type_of(error.status());
    let code = reason(error).to_lowercase().replace(' ', "_");
    json!({"error": {"message": error.to_string(), "type": kind, "param": null, "code": code}})
}

/// As TorchServe has it. Clients of LMI and TGI look for `error`, so a model that `generates` has
/// that too.
pub fn usual_error(error: &Error, generates: bool) -> Value {
    let kind = format!("{}Exception", reason(error).replace(' ', ""));
    let mut body = json!({"code": error.status(), "type": kind, "message": error.to_string()});
    if generates {
        body["error"] = error.to_string().into();
        body["error_type"] = error_type(error).into();
    }
    body
}

/// As TGI and TEI name it.
pub fn error_type(error: &Error) -> &'static str {
    match (error.kind, error.status()) {
        (Kind::Unavailable | Kind::Full, _) => "overloaded",
        (_, 400..500) => "validation",
        _ => "generation",
    }
}

//! Anthropic's route.

use actix_web::http::Method;
use berth_codec::anthropic;
use berth_core::error::Error;
use serde_json::{Value, json};

use crate::http::{Protocol, Routes, about, generate_by_name};

const PATHS: [&str; 2] = ["/v1/messages", "/anthropic/v1/messages"];

const PROTOCOL: Protocol = Protocol {
    name: "anthropic",
    owns: |_, path| PATHS.iter().any(|own| path.starts_with(own)),
    is_health: |_| false,
    error_body,
    error_schema: "AnthropicError",
};

pub fn routes(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    let chat = |request| generate_by_name(request, None, anthropic::decode, error_body);
    routes.at(PATHS).on(Method::POST, chat, about("Continue a chat", "Message").taking("Messages"));
}

fn error_body(error: &Error, _: bool) -> Value {
    let kind = match error.status() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": error.to_string()}})
}

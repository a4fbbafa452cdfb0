//! Errors as OpenAI's API names them.

pub fn type_of(status: u16) -> &'static str {
    if status < 500 { "invalid_request_error" } else { "server_error" }
}

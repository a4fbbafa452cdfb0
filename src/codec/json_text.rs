//! Any JSON value from text, with errors that a caller can act on, and back.

use berth_core::{
    bad_input,
    error::{Error, Result, shortened},
};
use serde::Deserialize;
use serde_json::Value;

pub fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| invalid(error, text))
}

pub fn invalid(error: serde_json::Error, text: &str) -> Error {
    // serde quotes a misplaced string whole, however long it is.
    let cause = shortened(&error.to_string(), 300);
    // A record's own line is named by whoever reads the records.
    let cause =
        if text.contains('\n') { cause } else { cause.replace(" at line 1 column", " at column") };
    let cause = cause.replace("recursion limit exceeded", "values nest at most 128 deep");
    let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
    let is_non_finite = rest.starts_with("NaN") || rest.starts_with("Infinity");
    let hint = if is_non_finite { "; only a tensor can hold NaN or Infinity" } else { "" };
    bad_input!("invalid JSON: {cause}{hint}")
}

/// Some clients, and all of v2's, send an object or a list as text.
pub fn parse_if_text(value: Value) -> Result<Value> {
    if let Value::String(text) = value { parse(&text) } else { Ok(value) }
}

/// A string without its quotes, and anything else as JSON.
pub fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

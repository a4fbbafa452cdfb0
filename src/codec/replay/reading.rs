//! A reply in any format becomes JSON, so that there is one way to compare.

use berth_core::format::{Format, NPY_MAGIC};
use serde_json::{Deserializer, Value, json};
use sha2::{Digest, Sha256};

use super::recorded::Body;
use crate::workflow::Datum;

/// Where each dialect's stream has a piece of its text.
const PIECES: [&str; 7] = [
    "/choices/0/delta/content",
    "/choices/0/delta/reasoning_content",
    "/choices/0/text",
    "/token/text",
    "/text_output",
    "/delta/text",
    "/delta",
];

pub fn read_reply(Body { content_type, bytes }: &Body) -> Value {
    if bytes.starts_with(NPY_MAGIC) {
        let array = Datum::of_body(Format::Npy.media_type(), bytes.clone());
        if let Ok(value) = array.and_then(|array| array.to_json()) {
            return value;
        }
    }
    let Ok(text) = std::str::from_utf8(bytes) else {
        let digest =
            String::from_iter(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")));
        return json!({"sha256": digest});
    };
    if content_type.starts_with("text/csv") {
        return cells(text);
    }
    if content_type.starts_with("text/event-stream") {
        let data = text.lines().filter_map(|line| line.strip_prefix("data:"));
        return joined(data.filter_map(|event| serde_json::from_str(event).ok()).collect());
    }
    match Deserializer::from_str(text).into_iter().collect::<Result<Vec<Value>, _>>() {
        Ok(mut values) if values.len() == 1 && values[0].get("token").is_none() => values.remove(0),
        Ok(values) if values.first().is_some_and(|first| first["token"].is_object()) => {
            joined(values)
        }
        Ok(values) => values.into(),
        Err(_) => text.into(),
    }
}

/// Servers differ in whether one column is a row.
fn cells(text: &str) -> Value {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).flexible(true).from_reader(text.as_bytes());
    let cell = |text: &str| text.trim().parse().map_or_else(|_| text.into(), Value::Number);
    let rows = reader.into_records().flatten().map(|row| Vec::from_iter(row.iter().map(cell)));
    let rows = Vec::from_iter(rows);
    if rows.len() == 1 || rows.iter().all(|row| row.len() == 1) {
        rows.concat().into()
    } else {
        rows.into()
    }
}

/// Servers cut a stream's text in different places.
fn joined(events: Vec<Value>) -> Value {
    let piece = |event| PIECES.iter().find_map(|place| Value::pointer(event, place)?.as_str());
    match Vec::from_iter(events.iter().filter_map(piece)) {
        pieces if pieces.is_empty() => events.into(),
        pieces => json!({"text": pieces.concat()}),
    }
}

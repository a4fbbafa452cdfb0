//! A line that is a request's body, or that wraps one with its route and its reply.

use base64::prelude::*;
use berth_core::{bail, error::Result};
use serde_json::{Map, Value, json};

use super::recorded::{Body, INVOCATIONS, Recorded, is_json, is_v2, v2_path};
use crate::json_text::as_text;

const KEYS: [&str; 9] = [
    "id",
    "path",
    "headers",
    "request",
    "request_base64",
    "request_type",
    "response",
    "response_base64",
    "response_type",
];

fn body_in(line: &Value, key: &str) -> Result<Option<Body>> {
    let content_type = line[format!("{key}_type")].as_str();
    match (line[format!("{key}_base64")].as_str(), line.get(key)) {
        (Some(encoded), _) => Body::of_text(content_type, encoded, true).map(Some),
        (None, value) => value.map(|value| Body::of_value(content_type, value)).transpose(),
    }
}

pub fn is_wrapper(line: &Value) -> bool {
    let Some(fields) = line.as_object() else { return false };
    (fields.contains_key("request") || fields.contains_key("request_base64"))
        && fields.keys().all(|key| KEYS.contains(&key.as_str()))
}

pub fn read(line: &Value, place: String) -> Result<Recorded> {
    let usual_path = |body| if is_v2(body) { v2_path("infer") } else { INVOCATIONS.into() };
    // A line of OpenAI's Batch API.
    if let (Some(id), Some(path)) = (line.get("custom_id"), line["url"].as_str()) {
        let request = Body::json(&line["body"]);
        return Ok(Recorded { id: as_text(id), path: path.into(), request, ..Recorded::default() });
    }
    let Some(request) = body_in(line, "request")? else {
        let request = Body::json(line);
        return Ok(Recorded { id: place, path: usual_path(line), request, ..Recorded::default() });
    };
    let mut keys = line.as_object().into_iter().flat_map(Map::keys);
    if let Some(other) = keys.find(|key| !KEYS.contains(&key.as_str())) {
        bail!("a line with a request has no key {other:?}; its keys are {}", KEYS.join(", "));
    }
    let reply = body_in(line, "response")?;
    let given = line["headers"].as_object().into_iter().flatten();
    let mut headers =
        Vec::from_iter(given.map(|(name, value)| (name.to_lowercase(), as_text(value))));
    if headers.iter().all(|(name, _)| name != "accept") {
        headers.extend(line["response_type"].as_str().map(|given| ("accept".into(), given.into())));
    }
    Ok(Recorded {
        id: line.get("id").map_or(place, as_text),
        path: line["path"].as_str().map_or_else(|| usual_path(&line["request"]), String::from),
        headers,
        request,
        reply,
    })
}

/// With this reply, in the form that [`read`] takes.
pub fn as_line(recorded: &Recorded, reply: &Body) -> Value {
    let mut line = json!({"id": recorded.id, "path": recorded.path});
    if !recorded.headers.is_empty() {
        line["headers"] = recorded.headers.iter().cloned().collect();
    }
    for (key, body) in [("request", &recorded.request), ("response", reply)] {
        if let Some(value) = body.as_json().filter(|_| is_json(&body.content_type)) {
            line[key] = value;
            continue;
        }
        line[format!("{key}_type")] = body.content_type.as_str().into();
        match std::str::from_utf8(&body.bytes) {
            Ok(text) if !is_json(&body.content_type) => line[key] = text.into(),
            _ => line[format!("{key}_base64")] = BASE64_STANDARD.encode(&body.bytes).into(),
        }
    }
    line
}

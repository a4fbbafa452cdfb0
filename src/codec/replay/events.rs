//! What KServe's logger writes: a CloudEvent, or the record that it puts in a bucket.

use berth_core::{bad_input, error::Result};
use serde_json::Value;

use super::recorded::{Body, INVOCATIONS, is_v2, v1_path, v2_path};

const TYPE: &str = "org.kubeflow.serving.inference.";
/// A body with such a key went to such a route.
const OPENAI_ROUTES: [(&str, &str); 4] = [
    ("messages", "/openai/v1/chat/completions"),
    ("prompt", "/openai/v1/completions"),
    ("documents", "/openai/v1/rerank"),
    ("input", "/openai/v1/embeddings"),
];

pub struct Event {
    /// A request and its reply have the same.
    pub id: String,
    pub is_request: bool,
    /// A transformer and an explainer log under their predictor's id.
    pub is_predictors: bool,
    pub body: Body,
}

/// Versions of the logger differ in their capitals.
fn text_in<'a>(event: &'a Value, names: &[&str]) -> Option<&'a str> {
    let is_named = |key: &String| names.iter().any(|name| key.eq_ignore_ascii_case(name));
    event.as_object()?.iter().find(|(key, _)| is_named(key))?.1.as_str()
}

fn kind_of(event: &Value) -> Option<&str> {
    text_in(event, &["type", "ReqType"])?.strip_prefix(TYPE)
}

pub fn is_event(value: &Value) -> bool {
    kind_of(value).is_some()
}

pub fn read(event: &Value) -> Result<Event> {
    let content_type = text_in(event, &["datacontenttype", "ContentType"]);
    let body = match text_in(event, &["data_base64", "Bytes"]) {
        Some(encoded) => Body::of_text(content_type, encoded, true)?,
        None if event["data"].is_null() => return Err(bad_input!("the event has no data")),
        None => Body::of_value(content_type, &event["data"])?,
    };
    Ok(Event {
        id: text_in(event, &["id"]).ok_or_else(|| bad_input!("the event has no id"))?.into(),
        is_request: kind_of(event) == Some("request"),
        is_predictors: text_in(event, &["component"])
            .is_none_or(|name| ["", "predictor"].contains(&name)),
        body,
    })
}

/// An event does not name its route.
pub fn path_of(request: &Body) -> String {
    match request.as_json().unwrap_or_default() {
        body if is_v2(&body) => v2_path("infer"),
        body if body["text_input"].is_string() => v2_path("generate"),
        body if body["instances"].is_array() || body["inputs"].is_array() => v1_path(),
        body => {
            let route = OPENAI_ROUTES.iter().find(|(key, _)| !body[key].is_null());
            route.map_or(INVOCATIONS, |(_, path)| path).into()
        }
    }
}

//! One request as it was sent, whichever file it came from.

use base64::prelude::*;
use berth_core::{bad_input, error::Result, format::Format};
use bytes::Bytes;
use serde_json::Value;

pub const INVOCATIONS: &str = "/invocations";
/// In a path, it stands for the model that is asked.
const NAME: &str = "{name}";

#[derive(Clone, Default)]
pub struct Body {
    pub content_type: String,
    pub bytes: Bytes,
}

#[derive(Clone, Default)]
pub struct Recorded {
    pub id: String,
    pub path: String,
    pub headers: Vec<(String, String)>,
    pub request: Body,
    pub reply: Option<Body>,
}

impl Body {
    pub fn json(value: &Value) -> Self {
        Self { content_type: Format::Json.media_type().into(), bytes: value.to_string().into() }
    }

    pub(super) fn of_text(content_type: Option<&str>, text: &str, is_base64: bool) -> Result<Self> {
        let bytes = if is_base64 { BASE64_STANDARD.decode(text) } else { Ok(text.into()) };
        let bytes = bytes.map_err(|error| bad_input!("a body is not valid base64: {error}"))?;
        let content_type = content_type.filter(|given| !given.is_empty());
        Ok(Self {
            content_type: content_type.unwrap_or(Format::Json.media_type()).into(),
            bytes: bytes.into(),
        })
    }

    /// A string is the body itself, unless the type is JSON's.
    pub(super) fn of_value(content_type: Option<&str>, value: &Value) -> Result<Self> {
        match value {
            Value::String(text) if content_type.is_some_and(|given| !is_json(given)) => {
                Self::of_text(content_type, text, false)
            }
            _ => Self::of_text(content_type, &value.to_string(), false),
        }
    }

    pub fn as_json(&self) -> Option<Value> {
        serde_json::from_slice(&self.bytes).ok()
    }
}

pub(super) fn is_json(content_type: &str) -> bool {
    content_type
        .split(';')
        .next()
        .is_some_and(|essence| essence.trim() == Format::Json.media_type())
}

pub(super) fn is_v2(body: &Value) -> bool {
    body["inputs"][0]["datatype"].is_string()
}

pub(super) fn v2_path(end: &str) -> String {
    format!("/v2/models/{NAME}/{end}")
}

pub(super) fn v1_path() -> String {
    format!("/v1/models/{NAME}:predict")
}

fn after_step(path: &str) -> &str {
    &path[path.find(['/', ':', '?']).unwrap_or(path.len())..]
}

impl Recorded {
    /// A model and a version that are named in it give way to this one.
    pub fn path_for(&self, name: &str) -> String {
        let starts = ["/v1/models/", "/v2/models/", "/predictions/", "/models/"];
        let Some(start) = starts.into_iter().find(|start| self.path.starts_with(start)) else {
            return self.path.clone();
        };
        let rest = &self.path[start.len()..];
        let rest = after_step(rest);
        let version = match start {
            "/predictions/" => rest.strip_prefix('/'),
            _ => rest.strip_prefix("/versions/"),
        };
        format!("{start}{name}{}", version.map_or(rest, after_step))
    }

    /// Whether it asks for text that is drawn at random. OpenAI's and Anthropic's routes draw it
    /// unless they are told not to.
    pub fn is_sampled(&self, generates: bool) -> bool {
        let Some(body) = self.request.as_json() else { return false };
        let places = [&body, &body["parameters"], &body["parameters"]["generate_kwargs"]];
        let find = |key| places.iter().map(|place| &place[key]).find(|value| !value.is_null());
        let is_openai = body["messages"].is_array()
            || generates && ["prompt", "input"].iter().any(|key| !body[key].is_null());
        match (find("do_sample").and_then(Value::as_bool), find("temperature")) {
            (Some(is_asked), _) => is_asked,
            _ if !generates && !is_openai => false,
            _ if find("top_k").is_some_and(|count| count == 1) => false,
            (None, Some(temperature)) => temperature.as_f64() > Some(0.0),
            (None, None) => is_openai || find("top_k").or(find("top_p")).is_some(),
        }
    }
}

//! A request to `/invocations`, whose meaning depends on the model.

use berth_codec::media::ContentType;
use berth_core::error::{Error, Kind, Result};
use bytes::Bytes;

pub struct Invocation {
    pub body: Bytes,
    pub content_type: Option<String>,
    /// What `content_type` says, if it is a type of tensors or of JSON.
    pub media: Result<ContentType>,
    pub accept: Option<String>,
}

impl Invocation {
    pub fn content_type_starts(&self, start: &str) -> bool {
        self.content_type.as_ref().is_some_and(|given| given.to_lowercase().starts_with(start))
    }
}

pub fn not_text() -> Error {
    let message =
        "this model takes application/json, application/jsonlines, text/csv or text/plain";
    Error::new(Kind::UnsupportedMedia, message)
}

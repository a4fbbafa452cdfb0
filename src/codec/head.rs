//! The fields of a body that decide where it goes.

use serde::Deserialize;

#[derive(Default, Deserialize)]
pub struct Head {
    pub model: Option<String>,
    /// Opens or closes one of SageMaker's sessions.
    #[serde(rename = "requestType")]
    pub request_type: Option<String>,
}

impl Head {
    /// Empty unless the body is a JSON object.
    pub fn of(body: &[u8]) -> Self {
        let text = berth_core::text::decode(body).unwrap_or_default();
        let object = Some(text.trim_start()).filter(|text| text.starts_with('{'));
        object.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }
}

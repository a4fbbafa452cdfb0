//! What every reply to text or images has around it.

use serde_json::{Value, json};

pub struct Heading {
    pub id: String,
    /// The adapter's name where one answered.
    pub model: String,
    pub version: Option<String>,
    pub created: u64,
}

pub struct Whole {
    pub body: Vec<u8>,
    /// Set when binary tensors follow the JSON.
    pub json_length: Option<usize>,
}

impl From<Value> for Whole {
    fn from(value: Value) -> Self {
        Self { body: value.to_string().into_bytes(), json_length: None }
    }
}

impl Heading {
    /// The start of a v2 reply.
    pub(super) fn envelope(&self) -> Value {
        let mut reply = json!({"model_name": self.model, "id": self.id});
        self.version.iter().for_each(|version| reply["model_version"] = version[..].into());
        reply
    }
}

//! What every reply has.

use berth_core::memory::Permit;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Heading {
    pub id: String,
    /// The adapter's name where one answered.
    pub model: String,
    pub version: Option<String>,
    pub created: u64,
    /// The reply is charged to it as it is written.
    pub memory: Permit,
}

impl Heading {
    /// The start of a v2 reply.
    pub(crate) fn envelope(&self) -> Value {
        let mut reply = json!({"model_name": self.model, "id": self.id});
        self.version.iter().for_each(|version| reply["model_version"] = version[..].into());
        reply
    }
}

pub struct Encoded {
    pub body: Vec<u8>,
    /// How many numbers were sent as `null`.
    pub non_finite: u64,
}

impl From<Vec<u8>> for Encoded {
    fn from(body: Vec<u8>) -> Self {
        Self { body, non_finite: 0 }
    }
}

impl From<Value> for Encoded {
    fn from(value: Value) -> Self {
        value.to_string().into_bytes().into()
    }
}

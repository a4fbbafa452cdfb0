//! CloudEvents on KServe's v1 route. The reply comes in the mode of its request.

use berth_codec::{Encoded, parse_json};
use berth_core::{bad_input, error::Result, text};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use crate::http::{Incoming, Outgoing};

const STRUCTURED: &str = "application/cloudevents+json";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// It is no event.
    Plain,
    /// Its attributes are headers.
    Binary,
    /// Its attributes are in the body, beside `data`.
    Structured,
}

impl Mode {
    pub fn of(request: &Incoming) -> Self {
        match request.header("content-type") {
            Some(given) if given.to_lowercase().starts_with(STRUCTURED) => Self::Structured,
            _ if request.header("ce-specversion").is_some() => Self::Binary,
            _ => Self::Plain,
        }
    }

    /// What an event holds, or the body of any other request.
    pub fn data(self, body: Bytes) -> Result<Bytes> {
        #[derive(Deserialize)]
        struct Event {
            data: Option<Box<RawValue>>,
        }
        if self != Self::Structured {
            return Ok(body);
        }
        let data = parse_json::<Event>(&text::decode(&body)?)?.data;
        let data = data.ok_or_else(|| bad_input!("the event has no JSON under data"))?;
        Ok(String::from(Box::<str>::from(data)).into())
    }

    pub fn reply(self, data: Encoded, model: &str) -> Outgoing {
        if self == Self::Plain {
            return Outgoing::json(data);
        }
        let attribute = |variable, usual: String| std::env::var(variable).unwrap_or(usual);
        let headers = [
            ("ce-specversion", "1.0".to_owned()),
            ("ce-id", format!("{:032x}", fastrand::u128(..))),
            ("ce-type", attribute("CE_TYPE", "io.kserve.inference.response".into())),
            ("ce-source", attribute("CE_SOURCE", format!("io.kserve.inference.{model}"))),
        ];
        if self == Self::Binary {
            return headers
                .into_iter()
                .fold(Outgoing::json(data), |reply, (name, value)| reply.header(name, value));
        }
        let mut event = json!({"datacontenttype": "application/json"});
        for (name, value) in headers {
            event[name.trim_start_matches("ce-")] = value.into();
        }
        let start = event.to_string();
        let body =
            [&start.as_bytes()[..start.len() - 1], br#","data":"#, &data.body, b"}"].concat();
        Outgoing::new(STRUCTURED, Encoded { body, ..data })
    }
}

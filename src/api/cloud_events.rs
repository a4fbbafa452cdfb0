//! CloudEvents on KServe's v1 route. The reply comes in the mode of its request.

use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use super::{
    State,
    body::{Body, Source},
    call::Call,
    exchange, header,
    memory::Reading,
};
use crate::{
    codec,
    error::{Error, Result},
};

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

/// What an event holds, or the body of any other request.
pub enum Data<'a> {
    Unwrapped(Bytes),
    Unread(&'a HttpRequest, web::Payload),
}

impl Source for Data<'_> {
    async fn read(self, state: &State, call: &Call, is_raw: bool) -> Result<Body> {
        match self {
            Self::Unwrapped(data) => data.read(state, call, is_raw).await,
            Self::Unread(http, payload) => (http, payload).read(state, call, is_raw).await,
        }
    }
}

impl Mode {
    pub fn of(http: &HttpRequest) -> Self {
        match header(http, "content-type") {
            Some(given) if given.to_lowercase().starts_with(STRUCTURED) => Self::Structured,
            _ if header(http, "ce-specversion").is_some() => Self::Binary,
            _ => Self::Plain,
        }
    }

    pub async fn data<'a>(
        self,
        state: &State,
        call: &Call,
        http: &'a HttpRequest,
        payload: web::Payload,
    ) -> Result<Data<'a>> {
        #[derive(Deserialize)]
        struct Event {
            data: Option<Box<RawValue>>,
        }
        if self != Self::Structured {
            return Ok(Data::Unread(http, payload));
        }
        let unwrap = |body: Bytes| {
            let data = codec::parse_json::<Event>(&crate::text::decode(&body)?)?.data;
            let data = data.ok_or_else(|| Error::bad_input("the event has no JSON under data"))?;
            Ok(Bytes::from(String::from(Box::<str>::from(data))))
        };
        exchange::decode_as(Reading::Tensors, state, call, (http, payload), unwrap)
            .await
            .map(Data::Unwrapped)
    }

    pub fn reply(self, data: Vec<u8>, model: &str) -> HttpResponse {
        let mut response = HttpResponse::Ok();
        response.content_type("application/json");
        if self == Self::Plain {
            return response.body(data);
        }
        let attribute = |variable, usual: String| std::env::var(variable).unwrap_or(usual);
        let attributes = [
            ("specversion", "1.0".to_owned()),
            ("id", format!("{:032x}", fastrand::u128(..))),
            ("type", attribute("CE_TYPE", "io.kserve.inference.response".into())),
            ("source", attribute("CE_SOURCE", format!("io.kserve.inference.{model}"))),
        ];
        if self == Self::Binary {
            for (name, value) in attributes {
                response.insert_header((format!("ce-{name}"), value));
            }
            return response.body(data);
        }
        let mut event = json!({"datacontenttype": "application/json"});
        attributes.into_iter().for_each(|(name, value)| event[name] = value.into());
        let start = event.to_string();
        response
            .content_type(STRUCTURED)
            .body([&start.as_bytes()[..start.len() - 1], br#","data":"#, &data, b"}"].concat())
    }
}

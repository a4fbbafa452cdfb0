//! An HTTP request, as a route gets it.

use std::{pin::pin, sync::Arc};

use actix_web::{HttpRequest, dev::Payload, web};
use berth_codec::{Fields, Head};
use berth_core::{bad_input, compression::Compression, error::Result, raw::Message};
use berth_serve::{
    App, Body, Reading, RequestContext,
    dispatch::{Dialect, Target},
};
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::CONNECTION_HEADERS;
use crate::{access, body};

const PAGE_SIZE: usize = 100;

pub struct Incoming {
    pub http: HttpRequest,
    payload: Payload,
    /// The body, once it has been looked at.
    peeked: Option<Bytes>,
    pub context: Arc<RequestContext>,
}

/// Whether a body with no Content-Encoding is taken for gzip when it starts like it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gzip {
    Recognised,
    /// For a body that may hold any bytes at all.
    OnlyDeclared,
}

impl Incoming {
    pub fn new(http: HttpRequest, payload: web::Payload, context: Arc<RequestContext>) -> Self {
        Self { http, payload: payload.into_inner(), peeked: None, context }
    }

    pub fn app(&self) -> &App {
        &self.context.app
    }

    /// A header's value, unless it is empty or not text.
    pub fn header(&self, name: &str) -> Option<&str> {
        let value = self.http.headers().get(name)?.to_str().ok()?.trim();
        (!value.is_empty()).then_some(value)
    }

    /// A part of the path, in which the router has left `/`, `+` and `%` encoded.
    pub fn in_path(&self, key: &str) -> Option<String> {
        Some(percent_decode_str(self.http.match_info().get(key)?).decode_utf8_lossy().into_owned())
    }

    pub fn name(&self) -> String {
        self.in_path("name").unwrap_or_default()
    }

    pub fn version(&self) -> Option<&str> {
        self.http.match_info().get("version")
    }

    pub fn query(&self) -> Vec<(String, String)> {
        let query = self.http.uri().query().and_then(|query| web::Query::from_query(query).ok());
        query.map_or_else(Vec::new, web::Query::into_inner)
    }

    /// The model or the adapter of this name, else the default model.
    pub async fn target(&self, name: Option<&str>) -> Result<Target> {
        let context = self.context.clone();
        self.with_adapter(match name {
            Some(name) => Target::named(context, name, self.version()).await?,
            None => Target::default_model(context)?,
        })
    }

    /// Adds the adapter that a header or the query names.
    pub fn with_adapter(&self, mut target: Target) -> Result<Target> {
        let header = self.http.headers().get(access::ADAPTER);
        let in_header =
            header.and_then(|value| access::header_text(value.as_bytes())).map(String::from);
        let in_query =
            self.query().into_iter().filter(|(key, name)| key == "adapter" && !name.is_empty());
        for name in in_header.into_iter().chain(in_query.map(|(_, name)| name)) {
            target.name_adapter(name)?;
        }
        Ok(target)
    }

    /// What a Python handler is told of the request. Its Content-Type and its Accept may have come
    /// under other names.
    pub fn envelope(&self, content_type: Option<&str>, accept: Option<&str>) -> Message {
        let has_key = self.app().settings.api_key.is_some();
        let is_passed = |name: &str| {
            let is_secret = has_key && ["authorization", "x-api-key"].contains(&name);
            !(is_secret
                || CONNECTION_HEADERS.contains(&name)
                || ["content-encoding", "content-type", "accept"].contains(&name))
        };
        let headers = self.http.headers().iter().filter(|(name, _)| is_passed(name.as_str()));
        let headers = headers.map(|(name, value)| {
            (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
        });
        let mut message =
            Message { headers: headers.collect(), query: self.query(), ..Message::default() };
        for (name, value) in [("content-type", content_type), ("accept", accept)] {
            if let Some(value) = value {
                message.set_header(name, value);
            }
        }
        message
    }

    pub async fn body(&mut self, gzip: Gzip) -> Result<Body> {
        let declared = body::compression_named(self.header("content-encoding"))?;
        let stated = self.header("content-length").and_then(|length| length.parse().ok());
        let bytes = match self.peeked.take() {
            Some(bytes) => bytes,
            None => body::collect(&mut self.payload, stated.unwrap_or(0), 0, &self.context).await?,
        };
        let compression =
            declared.or(Compression::recognise(&bytes).filter(|_| gzip == Gzip::Recognised));
        Ok(Body { bytes, compression, context: self.context.clone() })
    }

    /// What the body says of where it goes. It can still be read afterwards.
    pub async fn peek(&mut self) -> Result<Head> {
        let context = self.context.clone();
        let read = async {
            let body = self.body(Gzip::OnlyDeclared).await?;
            self.peeked = Some(body.bytes.clone());
            context.admit(body.size(), move || Ok(Head::of(&body.expand()?))).await
        };
        context.within_longest(read).await
    }

    /// Reads the body, which `dialect` wraps, and has the model answer it.
    pub async fn answer<D: Dialect>(
        &mut self,
        target: Target,
        gzip: Gzip,
        dialect: impl FnOnce(Bytes) -> Result<D> + Send + 'static,
    ) -> Result<D::Reply> {
        target.refuse_stray_adapter(target.model.service())?;
        let target = Arc::new(target);
        // Unpinned, this large future would be copied into each one that waits for it.
        let answer = pin!(async {
            let body = self.body(gzip).await?;
            target.answer(body.size(), move || dialect(body.expand()?)).await
        });
        target.within_deadline(answer).await
    }

    /// Reads a body that means the same whatever the model.
    pub async fn decode<T: Send + 'static>(
        &mut self,
        reading: Reading,
        decode: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.context.clone();
        let read = async { self.body(Gzip::Recognised).await?.decode(reading, decode).await };
        context.within_longest(read).await
    }

    /// The fields of a JSON body that may be empty, over those of the query.
    pub async fn fields(&mut self) -> Result<Fields> {
        let mut fields = Fields::of(self.query().into_iter().collect())?;
        let parse = |body: Bytes| {
            if body.trim_ascii().is_empty() { Ok(Fields::default()) } else { Fields::parse(&body) }
        };
        fields.add(self.decode(Reading::Values, parse).await?.into_value())?;
        Ok(fields)
    }

    /// One page of a listing, as SageMaker asks for it. `list` gives up to a number of named items
    /// that come after a name.
    pub fn page(
        &self,
        key: &str,
        list: impl FnOnce(&str, usize) -> Vec<(String, Value)>,
    ) -> Result<Value> {
        let query = self.query();
        let given =
            |name| query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
        let limit = given("limit")
            .map_or(Some(PAGE_SIZE), |limit| limit.parse().ok().filter(|&limit| limit > 0));
        let limit = limit.ok_or_else(|| bad_input!("limit is a whole number above zero"))?;
        let items = list(given("next_page_token").unwrap_or_default(), limit.saturating_add(1));
        let token = (items.len() > limit).then(|| items[limit - 1].0.clone());
        let mut page =
            json!({key: items.into_iter().take(limit).map(|(_, item)| item).collect::<Value>()});
        if let Some(token) = token {
            page["nextPageToken"] = token.into();
        }
        Ok(page)
    }
}

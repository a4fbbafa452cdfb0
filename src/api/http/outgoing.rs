//! An HTTP reply. Unlike actix's own, it can be made on any thread.

use std::convert::Infallible;

use actix_web::{
    HttpResponse,
    body::SizedStream,
    http::{
        StatusCode,
        header::{CONTENT_TYPE, HeaderName, HeaderValue},
    },
};
use berth_codec::Encoded;
use berth_core::{
    error::{Error, Kind, Result},
    format::Format,
};
use berth_serve::App;
use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde_json::Value;

/// They are about one connection, and so never pass between a caller and a Python handler.
pub const CONNECTION_HEADERS: [&str; 5] =
    ["connection", "content-length", "expect", "keep-alive", "transfer-encoding"];
/// A larger body is sent in pieces.
const SENT_WHOLE: usize = 64 << 10;
const PIECE: usize = 256 << 10;

pub struct Outgoing {
    pub status: u16,
    /// Of two with one name, the later is sent.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    body: Body,
    /// How many numbers were sent as `null`.
    pub non_finite: u64,
}

enum Body {
    Whole(Bytes),
    /// An error cuts the connection, which is the only sign that fits every format.
    Stream(BoxStream<'static, Result<Bytes>>),
}

pub fn json_reply(body: Value) -> Result<Outgoing> {
    Ok(Outgoing::json(body))
}

impl Outgoing {
    pub fn whole(body: impl Into<Bytes>) -> Self {
        Self { status: 200, headers: Vec::new(), body: Body::Whole(body.into()), non_finite: 0 }
    }

    pub fn stream(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self { body: Body::Stream(pieces.boxed()), ..Self::whole(Bytes::new()) }
    }

    pub fn new(media_type: &'static str, body: impl Into<Encoded>) -> Self {
        let Encoded { body, non_finite } = body.into();
        let headers = vec![(CONTENT_TYPE, HeaderValue::from_static(media_type))];
        Self { headers, non_finite, ..Self::whole(body) }
    }

    pub fn json(body: impl Into<Encoded>) -> Self {
        Self::new(Format::Json.media_type(), body)
    }

    pub fn error(error: &Error, body: Value) -> Self {
        let reply = Self { status: error.status(), ..Self::json(body) };
        match error.kind {
            Kind::Unavailable | Kind::Full => reply.header("retry-after", "1"),
            Kind::Unauthenticated => reply.header("www-authenticate", "Bearer"),
            _ => reply,
        }
    }

    /// A value that no header can hold is left out.
    pub fn header(mut self, name: &'static str, value: impl TryInto<HeaderValue>) -> Self {
        self.headers
            .extend(value.try_into().ok().map(|value| (HeaderName::from_static(name), value)));
        self
    }

    pub(super) fn into_response(self, app: &App) -> HttpResponse {
        let mut response = HttpResponse::build(status_code(self.status));
        for header in self.headers {
            response.insert_header(header);
        }
        match self.body {
            Body::Stream(pieces) => response.streaming(pieces),
            Body::Whole(body) if body.len() <= SENT_WHOLE => response.body(body),
            // It counts against the memory for requests until its client has read it. Given whole,
            // it would be copied into a buffer that lasts as long as the connection.
            Body::Whole(body) => {
                let mut rest = app.memory.holding(body);
                let size = rest.len() as u64;
                let pieces = std::iter::from_fn(move || {
                    (!rest.is_empty())
                        .then(|| Ok::<_, Infallible>(rest.split_to(rest.len().min(PIECE))))
                });
                response.body(SizedStream::new(size, stream::iter(pieces)))
            }
        }
    }
}

pub(super) fn status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

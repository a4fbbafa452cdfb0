//! What happens around every request: its id, access, the log and the counts.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Instant,
};

use actix_web::{
    HttpMessage, ResponseError,
    body::{BodySize, BoxBody, MessageBody, SizedStream},
    dev::{ServiceRequest, ServiceResponse},
    http::{
        ConnectionType,
        header::{HeaderName, HeaderValue},
    },
    middleware::Next,
};
use futures_util::stream;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use super::{
    Shared, State, connections::Connection, errors::Protocol, kserve, kserve_v1, memory::Room,
    query, sagemaker,
};
use crate::{
    config::Models,
    error::{Error, Kind, Result, shortened},
    registry::Model,
};

const REQUEST_ID: &str = "x-request-id";
const MAX_ID_LENGTH: usize = 128;
/// Proxies refuse long headers.
const MAX_NAMED_ADAPTERS: usize = 16;

/// One request, as its handler and this module both see it.
pub struct Call {
    pub protocol: Protocol,
    pub started: Instant,
    /// From a header, or made up.
    pub id: String,
    /// The id in a v2 body.
    pub body_id: OnceLock<String>,
    pub model: OnceLock<Arc<Model>>,
    /// The adapters that were named outside the body.
    pub adapters: Vec<String>,
    pub room: Arc<Room>,
    answered_by: Mutex<Vec<String>>,
}

impl Call {
    pub fn new<'a>(
        state: &State,
        protocol: Protocol,
        header: impl Fn(&str) -> Option<&'a [u8]>,
    ) -> Self {
        let text = |name| {
            header(name)
                .map(|value| String::from_utf8_lossy(value.trim_ascii()))
                .filter(|value| !value.is_empty())
        };
        let id = match [sagemaker::INFERENCE_ID, REQUEST_ID]
            .into_iter()
            .find_map(text)
            .filter(|id| id.is_ascii())
        {
            Some(id) => id[..id.len().min(MAX_ID_LENGTH)].to_owned(),
            None => format!("{:016x}", fastrand::u64(..)),
        };
        let adapters =
            Vec::from_iter(text("x-amzn-sagemaker-adapter-identifier").map(String::from));
        let (body_id, model, answered_by) = Default::default();
        let (started, room) = (Instant::now(), Arc::new(state.memory.room()));
        Self { protocol, started, id, body_id, model, adapters, room, answered_by }
    }

    /// One step of a workflow, whose own time starts now.
    pub fn for_step(&self, state: &State) -> Self {
        Self::new(state, self.protocol, |name| (name == REQUEST_ID).then_some(self.id.as_bytes()))
    }

    /// The id that its reply carries.
    pub fn reply_id(&self) -> &str {
        self.body_id.get().unwrap_or(&self.id)
    }

    pub fn deadline(&self, model: &Model) -> Instant {
        self.started + model.settings.request_timeout.value
    }

    pub fn note_adapter(&self, name: &str) {
        let mut names = self.answered_by.lock();
        if names.len() < MAX_NAMED_ADAPTERS
            && !names.iter().any(|known| known == name)
            && !name.contains(char::is_control)
        {
            names.push(name.to_owned());
        }
    }

    pub fn reply_headers(&self, is_answered: bool) -> impl Iterator<Item = (&'static str, String)> {
        let adapters = Some(self.answered_by.lock().join(", "))
            .filter(|names| is_answered && !names.is_empty());
        [(REQUEST_ID, self.id.clone())]
            .into_iter()
            .chain(adapters.map(|names| ("berth-adapter", names)))
    }

    /// For a stream that fails after it has been counted as answered.
    pub fn record_late(&self, error: &Error) {
        let (model, protocol, status) =
            (self.model.get(), self.protocol.name(), error.status_code().as_u16());
        tracing::warn!(
            id = self.id,
            protocol,
            model = model.map(|model| &model.name),
            status,
            error = error.redacted(),
            "request failed while it streamed"
        );
        model.into_iter().for_each(|model| model.metrics.requests.count_error(protocol, status));
    }

    /// Logs and counts it. Health is neither.
    pub fn record(&self, state: &State, error: Option<&Error>) {
        let (model, protocol) = (self.model.get(), self.protocol.name());
        let (id, name) = (self.id.as_str(), model.map(|model| model.name.as_str()));
        let body_id = || self.body_id.get().map(|id| shortened(id, MAX_ID_LENGTH));
        let ms = || (self.started.elapsed().as_secs_f64() * 1e6).round() / 1e3;
        let status = error.map_or(200, |error| error.status_code().as_u16());
        match error {
            Some(error) => tracing::warn!(
                id,
                body_id = body_id(),
                protocol,
                model = name,
                status,
                ms = ms(),
                error = error.redacted(),
                "request failed"
            ),
            None if model.is_some() => tracing::debug!(
                id,
                body_id = body_id(),
                protocol,
                model = name,
                ms = ms(),
                "request answered"
            ),
            None => return,
        }
        state.metrics.requests(model.map(|model| &*model.metrics)).count(protocol, status);
    }
}

pub fn check_key(state: &State, authorization: Option<&[u8]>) -> Result<()> {
    let Some(key) = &state.settings.api_key else { return Ok(()) };
    let has_key = authorization
        .and_then(|value| value.trim_ascii().split_at_checked(7))
        .is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case(b"bearer ")
                && bool::from(token.trim_ascii().ct_eq(key.as_bytes()))
        });
    has_key.then_some(()).ok_or_else(|| {
        Error::new(Kind::Unauthenticated, "send the API key as Authorization: Bearer KEY")
    })
}

pub fn is_health(path: &str) -> bool {
    match Protocol::of_path(path) {
        Protocol::V1 => kserve_v1::is_health(path),
        Protocol::V2 => kserve::is_health(path),
        _ => sagemaker::is_health(path),
    }
}

pub async fn wrap(
    state: Shared,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    // The path as the router reads it, so that an encoded one cannot pass for health.
    let path = request.match_info().as_str();
    let header = |name: &str| request.headers().get(name).map(HeaderValue::as_bytes);
    let (mut call, is_health) =
        (Call::new(&state, Protocol::of_path(path), header), is_health(path));
    let in_query = query(request.request())
        .into_iter()
        .filter(|(key, name)| key == "adapter" && !name.is_empty());
    call.adapters.extend(in_query.map(|(_, name)| name));
    let seat = request.conn_data::<Connection>().map_or(Ok(()), Connection::check);
    let (call, has_seat) = (Arc::new(call), seat.is_ok());
    let access = seat.and_then(|()| check_key(&state, header("authorization")));
    request.extensions_mut().insert(call.clone());

    let mut response = match access {
        Err(error) if !is_health => request.error_response(error),
        _ => next.call(request).await?,
    };
    let error = response.response().error().and_then(|error| error.as_error::<Error>()).cloned();
    if !is_health {
        // A handler script may send a bad status with a body of its own.
        let status =
            Some(response.status().as_u16()).filter(|&status| status >= 400 && error.is_none());
        let own =
            status.map(|status| Error::new(Kind::Handler(status), "the handler chose this status"));
        call.record(&state, error.as_ref().or(own.as_ref()));
    }
    if let Some(error) = &error {
        let generates = call.model.get().is_some_and(|model| model.kind == Models::Decoder);
        response = response.into_response(call.protocol.response(error, generates));
    }

    let head = response.response_mut().head_mut();
    for (name, value) in call.reply_headers(error.is_none()) {
        if let Ok(value) = HeaderValue::try_from(value) {
            head.headers.insert(HeaderName::from_static(name), value);
        }
    }
    if state.health.is_stopping() || !has_seat {
        head.set_connection_type(ConnectionType::Close);
    }
    Ok(response.map_body(|_, body| in_pieces(body, &state)))
}

/// A large reply counts against the memory for requests until its client has read it. Given
/// whole, it would be copied into a buffer that lasts as long as the connection.
fn in_pieces(body: BoxBody, state: &State) -> BoxBody {
    const PIECE: usize = 256 << 10;
    if !matches!(body.size(), BodySize::Sized(size) if size > PIECE as u64) {
        return body;
    }
    let mut rest = match body.try_into_bytes() {
        Ok(bytes) => bytes,
        Err(stream) => return stream,
    };
    let (size, room) = (rest.len(), state.memory.room().occupying(rest.len()));
    let pieces = std::iter::from_fn(move || {
        let _held = &room;
        (!rest.is_empty()).then(|| Ok::<_, Infallible>(rest.split_to(rest.len().min(PIECE))))
    });
    SizedStream::new(size as u64, stream::iter(pieces)).boxed()
}

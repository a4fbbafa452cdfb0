//! One request on any protocol: its id, its room, its key, and its line in the log.

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use actix_web::ResponseError;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

use super::{State, errors::Protocol, memory::Room};
use crate::{
    error::{Error, Kind, Result, shortened},
    registry::Model,
};

const INFERENCE_ID: &str = "x-amzn-sagemaker-inference-id";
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
        let id = match [INFERENCE_ID, REQUEST_ID]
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

//! One request on any protocol: its id, its memory, its time, and its line in the log.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use berth_core::{
    error::{Error, Result, shortened},
    memory::Permit,
    units::Limit,
};
use berth_runtime::trace::Span;
use parking_lot::Mutex;

use crate::{
    app::App,
    pool::{self, RequestTurns},
    registry::Model,
};

pub const MAX_ID_LENGTH: usize = 128;
/// Proxies refuse long headers.
const MAX_NAMED_ADAPTERS: usize = 16;

pub struct RequestContext {
    pub app: Arc<App>,
    /// Its label in the metrics and the log.
    pub protocol: &'static str,
    pub started: Instant,
    /// From a header, or made up.
    pub id: String,
    /// The id in a v2 body.
    body_id: OnceLock<String>,
    pub model: OnceLock<Arc<Model>>,
    pub memory: Permit,
    turns: RequestTurns,
    answered_by: Mutex<Vec<String>>,
    /// Set if it is traced.
    pub span: OnceLock<Span>,
}

impl RequestContext {
    pub fn new(app: &Arc<App>, protocol: &'static str, id: String) -> Arc<Self> {
        Self::with_memory(app, protocol, id, app.memory.permit())
    }

    /// For a workflow's step or a piece of a job, whose `memory` is a part of the whole's.
    pub fn with_memory(
        app: &Arc<App>,
        protocol: &'static str,
        id: String,
        memory: Permit,
    ) -> Arc<Self> {
        Arc::new(Self {
            app: app.clone(),
            protocol,
            started: Instant::now(),
            id,
            body_id: OnceLock::new(),
            model: OnceLock::new(),
            memory,
            turns: RequestTurns::default(),
            answered_by: Mutex::default(),
            span: OnceLock::new(),
        })
    }

    /// Starts its span, if traces are on. `route` is the pattern that its path fits.
    pub fn trace<'a>(
        &self,
        route: impl FnOnce() -> String,
        header: impl Fn(&str) -> Option<&'a [u8]>,
    ) {
        if let Some(span) = Span::of_request(route, header) {
            span.set("berth.request.id", self.id.clone());
            _ = self.span.set(span);
        }
    }

    /// Starts its span inside that of the request that it is a part of, if that is traced.
    pub fn trace_within(&self, whole: &Self, name: impl FnOnce() -> String) {
        if let Some(span) = whole.span.get().and_then(|span| span.child(name(), self.started)) {
            _ = self.span.set(span);
        }
    }

    /// Runs work that goes through about `bytes`, off the I/O threads if that is many.
    pub async fn offload<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        pool::run(&self.turns, self.model_turns(), false, bytes, work).await
    }

    /// As [`Self::offload`], for a new request, which is refused when too many wait already.
    pub async fn admit<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        pool::run(&self.turns, self.model_turns(), true, bytes, work).await
    }

    fn model_turns(&self) -> &pool::ModelTurns {
        self.model.get().map_or(&self.app.turns, |model| &model.turns)
    }

    pub fn note_body_id(&self, id: String) {
        self.body_id.get_or_init(|| id);
    }

    pub fn reply_id(&self) -> &str {
        self.body_id.get().unwrap_or(&self.id)
    }

    pub(crate) fn note_adapter(&self, name: &str) {
        let mut names = self.answered_by.lock();
        let is_new = !names.iter().any(|known| known == name);
        if is_new && names.len() < MAX_NAMED_ADAPTERS && !name.contains(char::is_control) {
            names.push(name.to_owned());
        }
    }

    /// The first few adapters that it went to.
    pub fn answered_by(&self) -> String {
        self.answered_by.lock().join(", ")
    }

    /// Gives up on `work` when the request's time, or the server's, is over.
    pub async fn within<T>(
        &self,
        timeout: &Limit<Duration>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let deadline = self.started + timeout.value;
        tokio::select! {
            biased;
            done = tokio::time::timeout_at(deadline.into(), work) => {
                done.unwrap_or_else(|_| Err(Error::deadline(timeout)))
            }
            error = self.app.health.given_up() => Err(error),
        }
    }

    /// Limits `work` by the model's timeout or, while no model is known, by the longest of all.
    pub async fn within_longest<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout_of = |model: &Arc<Model>| model.settings.request_timeout.value;
        let longest = || self.app.registry.all().into_iter().max_by_key(timeout_of);
        let model = self.model.get().cloned().or_else(longest);
        let settings = model.as_ref().map_or(&self.app.settings.usual, |model| &model.settings);
        let timeout = settings.request_timeout.clone();
        // Holding it would delay its unloading.
        drop(model);
        self.within(&timeout, work).await
    }

    /// For a load or an unload, which has deadlines of its own.
    pub async fn until_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            done = work => done,
            error = self.app.health.given_up() => Err(error),
        }
    }

    /// For a stream that fails after it has been counted as answered.
    pub fn record_late(&self, error: &Error) {
        let Some(model) = self.model.get().filter(|_| !self.app.is_private) else { return };
        tracing::warn!(
            id = self.id,
            protocol = self.protocol,
            model = model.name,
            status = error.status(),
            error = error.redacted(),
            "request failed while it streamed"
        );
        model.metrics.requests.count_error(self.protocol, error.status());
        self.span.get().iter().for_each(|span| span.fail(error.redacted()));
        self.app.failures.add(&self.id, Some(&model.name), error);
    }

    /// Logs and counts it, unless it has succeeded without reaching a model.
    pub fn record(&self, error: Option<&Error>) {
        if self.app.is_private {
            return;
        }
        let Self { id, protocol, .. } = self;
        let model = self.model.get();
        let name = model.map(|model| &model.name);
        let body_id = || self.body_id.get().map(|id| shortened(id, MAX_ID_LENGTH));
        let ms = || (self.started.elapsed().as_secs_f64() * 1e6).round() / 1e3;
        let status = error.map_or(200, Error::status);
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
            None => return self.describe_span(None),
        }
        if let Some(error) = error {
            self.app.failures.add(id, name.map(String::as_str), error);
        }
        self.count(error);
    }

    fn describe_span(&self, error: Option<&Error>) {
        let Some(span) = self.span.get() else { return };
        let status = error.map_or(200, Error::status);
        span.set("http.response.status_code", i64::from(status));
        if let Some(model) = self.model.get() {
            span.set("berth.model", model.name.clone());
        }
        if let names @ [_, ..] = &self.answered_by.lock()[..]
            && error.is_none()
        {
            span.set("berth.adapter", names.join(", "));
        }
        error.iter().filter(|_| status >= 500).for_each(|error| span.fail(error.redacted()));
    }

    /// In the metrics, and on its span.
    pub(crate) fn count(&self, error: Option<&Error>) {
        if self.app.is_private {
            return;
        }
        let status = error.map_or(200, Error::status);
        let model = self.model.get();
        self.app.metrics.requests(model.map(|model| &*model.metrics)).count(self.protocol, status);
        self.describe_span(error);
        let Some(model) = model else { return };
        let seconds = self.started.elapsed().as_secs_f64();
        model.metrics.latency.observe(seconds);
        let Some(adapters) = &model.adapters else { return };
        for name in self.answered_by.lock().iter().filter(|name| adapters.knows(name)) {
            model.metrics.count_for_adapter(name, status, seconds);
        }
    }
}

//! OpenTelemetry spans. Until [`switch_on`] is called, none is made.

use std::{
    sync::{Arc, OnceLock},
    time::{Instant, SystemTime},
};

use opentelemetry::{
    Context, KeyValue, Value,
    global::{self, BoxedTracer},
    propagation::Extractor,
    trace::{SpanKind, Status, TraceContextExt, Tracer},
};

static TRACER: OnceLock<BoxedTracer> = OnceLock::new();

/// Call it once the global provider and propagator are set.
pub fn switch_on() {
    _ = TRACER.set(global::tracer("berth"));
}

/// It ends when its last clone is dropped.
#[derive(Clone)]
pub struct Span(Arc<Open>);

struct Open(Context);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.span().end();
    }
}

struct Given<'a>([Option<(&'static str, &'a str)>; 2]);

impl Extractor for Given<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().flatten().find(|(name, _)| *name == key).map(|(_, value)| *value)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.iter().flatten().map(|(name, _)| *name).collect()
    }
}

impl Span {
    /// It continues the caller's trace. `None` if it is not recorded.
    pub fn of_request<'a>(
        name: impl FnOnce() -> String,
        header: impl Fn(&str) -> Option<&'a [u8]>,
    ) -> Option<Self> {
        TRACER.get()?;
        let text = |name| Some((name, std::str::from_utf8(header(name)?).ok()?));
        let given = Given(["traceparent", "tracestate"].map(text));
        let parent = global::get_text_map_propagator(|propagator| propagator.extract(&given));
        Self::start(name(), SpanKind::Server, SystemTime::now(), &parent)
    }

    fn start(name: String, kind: SpanKind, time: SystemTime, parent: &Context) -> Option<Self> {
        let tracer = TRACER.get()?;
        let span = tracer.span_builder(name).with_kind(kind).with_start_time(time);
        let context = parent.with_span(span.start_with_context(tracer, parent));
        context.span().is_recording().then(|| Self(Arc::new(Open(context.clone()))))
    }

    pub fn child(&self, name: impl Into<String>, started: Instant) -> Option<Self> {
        let time = SystemTime::now() - started.elapsed();
        Self::start(name.into(), SpanKind::Internal, time, &self.0.0)
    }

    pub fn set(&self, key: &'static str, value: impl Into<Value>) {
        self.0.0.span().set_attribute(KeyValue::new(key, value));
    }

    pub fn fail(&self, cause: String) {
        self.0.0.span().set_status(Status::error(cause));
    }
}

/// The spans of one call of a model: its wait, and then its work until the call is dropped.
#[derive(Clone)]
pub struct Stages(Arc<(OnceLock<Option<Span>>, Span)>);

impl Stages {
    pub fn within(parent: Span) -> Self {
        Self(Arc::new((OnceLock::new(), parent)))
    }

    /// Call it when the model takes the work up. Only the first time counts.
    pub fn begin(&self, arrived: Instant) {
        let (work, parent) = &*self.0;
        work.get_or_init(|| {
            drop(parent.child("queue", arrived));
            parent.child("model", Instant::now())
        });
    }
}

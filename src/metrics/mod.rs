//! Prometheus metrics. No label comes from a caller.

mod generation;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

pub use generation::GenerationMetrics;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type ModelLabels = [(&'static str, String); 2];
type RequestLabels = (ModelLabels, ([(&'static str, &'static str); 1], [(&'static str, u16); 1]));
type StageLabels = (ModelLabels, [(&'static str, &'static str); 1]);

pub struct Metrics {
    registry: Registry,
    requests: Family<RequestLabels, Counter>,
    errors: Family<RequestLabels, Counter>,
    stages: Family<StageLabels, Histogram>,
    batch_rows: Family<ModelLabels, Histogram>,
    batch_requests: Family<ModelLabels, Histogram>,
    queue_depth: Family<ModelLabels, Gauge>,
    non_finite: Family<ModelLabels, Counter>,
    bad_records: Family<ModelLabels, Counter>,
    generation: generation::Families,
}

/// One model's series, looked up once.
pub struct ModelMetrics {
    labels: ModelLabels,
    pub decode: Measure,
    pub queue: Measure,
    pub inference: Measure,
    pub encode: Measure,
    pub batch_rows: Measure,
    pub batch_requests: Histogram,
    pub queue_depth: Gauge,
    pub non_finite: Counter,
    pub bad_records: Counter,
    pub answered: AtomicU64,
    pub failed: AtomicU64,
    pub generation: Option<Arc<GenerationMetrics>>,
}

/// A histogram, with the sum and count of what it has seen since its mean was last taken.
pub struct Measure {
    histogram: Histogram,
    recent: Mutex<(f64, f64)>,
}

impl Measure {
    fn new(histogram: Histogram) -> Self {
        Self { histogram, recent: Mutex::default() }
    }

    pub fn observe(&self, value: f64) {
        self.histogram.observe(value);
        let mut recent = self.recent.lock();
        *recent = (recent.0 + value, recent.1 + 1.0);
    }

    pub fn take_mean(&self) -> f64 {
        let (sum, count) = std::mem::take(&mut *self.recent.lock());
        sum / count.max(1.0)
    }

    pub fn record_since(&self, start: Instant) {
        self.observe(start.elapsed().as_secs_f64());
    }

    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.record_since(start);
        result
    }
}

impl Metrics {
    pub fn new() -> Self {
        let counts = || Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let mut registry = Registry::with_prefix("berth");
        let mut all = Self {
            generation: generation::Families::register(&mut registry),
            registry,
            requests: Family::default(),
            errors: Family::default(),
            stages: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(1.0 / 65536.0, 2.0, 23))
            }),
            batch_rows: Family::new_with_constructor(counts),
            batch_requests: Family::new_with_constructor(counts),
            queue_depth: Family::default(),
            non_finite: Family::default(),
            bad_records: Family::default(),
        };
        let registry = &mut all.registry;
        registry.register(
            "requests",
            "Inference requests, and any other request that failed",
            all.requests.clone(),
        );
        registry.register("errors", "Requests that failed", all.errors.clone());
        registry.register(
            "stage_seconds",
            "Time in decode, queue, inference and encode",
            all.stages.clone(),
        );
        registry.register("batch_rows", "Rows in each forward call", all.batch_rows.clone());
        registry.register(
            "batch_requests",
            "Requests in each forward call",
            all.batch_requests.clone(),
        );
        registry.register(
            "queue_depth",
            "Requests that wait for the model",
            all.queue_depth.clone(),
        );
        registry.register(
            "non_finite_values",
            "Numbers that were sent as null in JSON",
            all.non_finite.clone(),
        );
        registry.register("bad_records", "Records that got an error line", all.bad_records.clone());
        all
    }

    pub fn for_model(&self, name: &str, version: Option<&str>, generates: bool) -> ModelMetrics {
        let labels = model_labels(name, version.unwrap_or_default());
        let timer = |stage| {
            Measure::new(self.stages.get_or_create_owned(&(labels.clone(), [("stage", stage)])))
        };
        ModelMetrics {
            decode: timer("decode"),
            queue: timer("queue"),
            inference: timer("inference"),
            encode: timer("encode"),
            batch_rows: Measure::new(self.batch_rows.get_or_create_owned(&labels)),
            batch_requests: self.batch_requests.get_or_create_owned(&labels),
            queue_depth: self.queue_depth.get_or_create_owned(&labels),
            non_finite: self.non_finite.get_or_create_owned(&labels),
            bad_records: self.bad_records.get_or_create_owned(&labels),
            answered: AtomicU64::new(0),
            failed: AtomicU64::new(0),
            generation: generates.then(|| Arc::new(self.generation.for_model(&labels))),
            labels,
        }
    }

    pub fn count_request(&self, model: Option<&ModelMetrics>, protocol: &'static str, status: u16) {
        self.requests.get_or_create(&request_labels(model, protocol, status)).inc();
        match model {
            _ if status >= 400 => self.count_error(model, protocol, status),
            Some(model) => _ = model.answered.fetch_add(1, Relaxed),
            None => {}
        }
    }

    pub fn count_error(&self, model: Option<&ModelMetrics>, protocol: &'static str, status: u16) {
        self.errors.get_or_create(&request_labels(model, protocol, status)).inc();
        model.into_iter().for_each(|model| _ = model.failed.fetch_add(1, Relaxed));
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = encode(&mut text, &self.registry);
        text
    }
}

fn request_labels(
    model: Option<&ModelMetrics>,
    protocol: &'static str,
    status: u16,
) -> RequestLabels {
    let labels = model.map_or_else(|| model_labels("", ""), |model| model.labels.clone());
    (labels, ([("protocol", protocol)], [("status", status)]))
}

fn model_labels(name: &str, version: &str) -> ModelLabels {
    // The encoder writes label values as they are, and a folder's name can hold anything.
    [("model", name.replace(['"', '\\', '\n'], "_")), ("version", version.to_owned())]
}

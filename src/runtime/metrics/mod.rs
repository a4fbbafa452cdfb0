//! Prometheus metrics. No label comes from a caller: an adapter is named only if it exists.

mod adapters;
mod generation;
mod handlers;
mod series;
mod vllm;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub use adapters::AdapterMetrics;
pub use generation::GenerationMetrics;
pub use handlers::Reading;
use handlers::{Gathered, HandlerMetrics};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::{encode, encode_registry},
    metrics::{
        counter::Counter,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use series::{Families, Labels, SeriesSet, label_value};
pub use series::{Measure, Tally};
pub use vllm::Generator;

/// A reload goes on with the series of the model that it replaces.
type Models = Arc<Mutex<HashMap<Labels, Weak<ModelMetrics>>>>;

#[derive(Clone)]
pub struct Metrics {
    families: Arc<Mutex<Families>>,
    models: Models,
    /// For requests that reached no model.
    unrouted: Arc<Requests>,
}

/// Counts by protocol and status.
pub struct Requests {
    series: SeriesSet,
    models: Models,
    counters: Mutex<BTreeMap<(u16, &'static str, &'static str), Counter>>,
    pub answered: AtomicU64,
    pub failed: AtomicU64,
}

impl Requests {
    fn new(series: SeriesSet, models: Models) -> Self {
        let (counters, answered, failed) = Default::default();
        Self { series, models, counters, answered, failed }
    }

    pub fn count(&self, protocol: &'static str, status: u16) {
        self.add(
            "requests",
            "Inference requests, and any other request that failed",
            protocol,
            status,
        );
        match status {
            400.. => self.count_error(protocol, status),
            _ => _ = self.answered.fetch_add(1, Relaxed),
        }
    }

    pub fn count_error(&self, protocol: &'static str, status: u16) {
        self.add("errors", "Requests that failed", protocol, status);
        self.failed.fetch_add(1, Relaxed);
    }

    /// How many have been answered, and how many have failed.
    pub fn totals(&self) -> (u64, u64) {
        let counters = self.counters.lock();
        let total = |has_failed: bool| {
            let all = counters.iter().filter(|((.., name), _)| *name == "requests");
            let chosen = all.filter(|((status, ..), _)| (*status >= 400) == has_failed);
            chosen.map(|(_, counter)| counter.get()).sum()
        };
        (total(false), total(true))
    }

    fn add(&self, name: &'static str, help: &str, protocol: &'static str, status: u16) {
        let new = || {
            let labels = ([("protocol", protocol)], [("status", status)]);
            self.series.get(name, help, Counter::default, (self.series.labels.clone(), labels))
        };
        self.counters.lock().entry((status, protocol, name)).or_insert_with(new).inc();
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        let mut models = self.models.lock();
        // A model of the same name may have taken the series over.
        if models.get(&self.series.labels).is_some_and(|model| model.strong_count() == 0) {
            models.remove(&self.series.labels);
            self.series.remove_all();
        }
    }
}

/// One model's series, looked up once.
pub struct ModelMetrics {
    pub requests: Requests,
    /// From a request's first byte to its reply's.
    pub latency: Measure,
    pub decode: Measure,
    pub queue: Measure,
    pub inference: Measure,
    pub encode: Measure,
    pub batch_rows: Measure,
    pub batch_requests: Histogram,
    pub queue_depth: Gauge,
    pub non_finite: Counter,
    pub bad_records: Counter,
    pub generation: OnceLock<Arc<GenerationMetrics>>,
    pub adapters: OnceLock<Arc<AdapterMetrics>>,
    pub(crate) handler: HandlerMetrics,
    worker_restarts: OnceLock<Counter>,
}

impl ModelMetrics {
    fn new(requests: Requests) -> Self {
        let series = &requests.series;
        let counts = || Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let batch_rows = series.histogram("batch_rows", "Rows in each forward call", counts);
        Self {
            latency: Measure::new(series.histogram(
                "request_seconds",
                "Time until a reply starts",
                series::seconds,
            )),
            decode: series.stage("decode"),
            queue: series.stage("queue"),
            inference: series.stage("inference"),
            encode: series.stage("encode"),
            batch_rows: Measure::new(batch_rows),
            batch_requests: series.histogram(
                "batch_requests",
                "Requests in each forward call",
                counts,
            ),
            queue_depth: series.gauge("queue_depth", "Requests that wait for the model"),
            non_finite: series
                .counter("non_finite_values", "Numbers that were sent as null in JSON"),
            bad_records: series.counter("bad_records", "Records that got an error line"),
            generation: OnceLock::new(),
            adapters: OnceLock::new(),
            handler: HandlerMetrics::default(),
            worker_restarts: OnceLock::new(),
            requests,
        }
    }

    pub(crate) fn record_batch(&self, requests: usize, rows: usize) {
        self.batch_requests.observe(requests as f64);
        self.batch_rows.observe(rows as f64);
    }

    pub fn with_generation(&self) -> Arc<GenerationMetrics> {
        let new = || Arc::new(GenerationMetrics::new(&self.requests.series));
        self.generation.get_or_init(new).clone()
    }

    /// `None` if it generates no text.
    pub fn as_generator(
        &self,
        name: &str,
        adapters: Vec<String>,
        max_adapters: usize,
    ) -> Option<Generator> {
        Some(Generator {
            name: name.to_owned(),
            generation: self.generation.get()?.clone(),
            queue_depth: self.queue_depth.get(),
            queue_seconds: self.queue.histogram.clone(),
            adapters,
            max_adapters,
        })
    }

    pub fn worker_restarts(&self) -> &Counter {
        let help = "Python workers that died, or were killed for being late";
        self.worker_restarts.get_or_init(|| self.requests.series.counter("worker_restarts", help))
    }

    pub fn count_for_adapter(&self, name: &str, status: u16, seconds: f64) {
        self.with_adapters().count(&self.requests.series, name, status, seconds);
    }

    pub fn with_adapters(&self) -> Arc<AdapterMetrics> {
        self.adapters.get_or_init(|| Arc::new(AdapterMetrics::new(&self.requests.series))).clone()
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let families = Arc::new(Mutex::new(Families::new()));
        let models = Models::default();
        let series = SeriesSet::new(families.clone(), labels("", ""));
        Self { unrouted: Arc::new(Requests::new(series, models.clone())), families, models }
    }
}

impl Metrics {
    pub fn for_model(&self, name: &str, version: Option<&str>) -> Arc<ModelMetrics> {
        let labels = labels(name, version.unwrap_or_default());
        // While this is locked, a model that is being dropped cannot take the new series along.
        let mut models = self.models.lock();
        if let Some(model) = models.get(&labels).and_then(Weak::upgrade) {
            return model;
        }
        let series = SeriesSet::new(self.families.clone(), labels.clone());
        let model = Arc::new(ModelMetrics::new(Requests::new(series, self.models.clone())));
        models.insert(labels, Arc::downgrade(&model));
        model
    }

    pub fn requests<'a>(&'a self, model: Option<&'a ModelMetrics>) -> &'a Requests {
        model.map_or(&self.unrouted, |model| &model.requests)
    }

    pub fn render(&self, generators: Vec<Generator>) -> String {
        // The last hold on a model must not be dropped while this is locked.
        let models = Vec::from_iter(self.models.lock().values().filter_map(Weak::upgrade));
        let mut of_handlers = Gathered::default();
        models.iter().for_each(|model| of_handlers.add(&model.handler));
        let mut others = Registry::default();
        others.register_collector(Box::new(vllm::Generators(generators)));
        others.register_collector(Box::new(of_handlers));
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = encode_registry(&mut text, &self.families.lock().registry);
        _ = encode(&mut text, &others);
        text
    }
}

fn labels(name: &str, version: &str) -> Labels {
    [("model", label_value(name)), ("version", label_value(version))]
}

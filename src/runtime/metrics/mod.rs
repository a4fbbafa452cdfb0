//! Prometheus metrics. No label comes from a caller.

mod adapters;
mod generation;
mod series;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

pub use adapters::AdapterMetrics;
pub use generation::GenerationMetrics;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
};
use series::{Families, Removals};

type Labels = [(&'static str, String); 2];
type About = (&'static str, &'static str);

struct Shared {
    families: Families,
    /// A reload goes on with the series of the model that it replaces.
    models: HashMap<Labels, Weak<ModelMetrics>>,
}

#[derive(Clone)]
pub struct Metrics {
    shared: Arc<Mutex<Shared>>,
    /// For requests that reached no model.
    unrouted: Arc<Requests>,
}

/// The maker of one model's series, which are removed when it is dropped.
struct Own {
    shared: Arc<Mutex<Shared>>,
    labels: Labels,
    removals: Mutex<Removals>,
}

impl Own {
    fn counter(&self, about: About) -> Counter {
        self.shared.lock().families.series(
            about,
            Counter::default,
            self.labels.clone(),
            &mut self.removals.lock(),
        )
    }

    fn gauge(&self, about: About) -> Gauge {
        self.shared.lock().families.series(
            about,
            Gauge::default,
            self.labels.clone(),
            &mut self.removals.lock(),
        )
    }

    fn histogram(&self, about: About, new: fn() -> Histogram) -> Histogram {
        self.shared.lock().families.series(
            about,
            new,
            self.labels.clone(),
            &mut self.removals.lock(),
        )
    }

    fn stage(&self, stage: &'static str) -> Measure {
        let about = ("stage_seconds", "Time in decode, queue, inference and encode");
        let new = || Histogram::new(exponential_buckets(1.0 / 65536.0, 2.0, 23));
        let labels = (self.labels.clone(), [("stage", stage)]);
        Measure::new(self.shared.lock().families.series(
            about,
            new,
            labels,
            &mut self.removals.lock(),
        ))
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        let models = &mut self.shared.lock().models;
        // A model of the same name may have taken the series over.
        if models.get(&self.labels).is_some_and(|model| model.strong_count() == 0) {
            models.remove(&self.labels);
            self.removals.get_mut().run();
        }
    }
}

/// Counts by protocol and status.
pub struct Requests {
    own: Own,
    counters: Mutex<BTreeMap<(u16, &'static str, &'static str), Counter>>,
    pub answered: AtomicU64,
    pub failed: AtomicU64,
}

impl Requests {
    fn new(shared: &Arc<Mutex<Shared>>, labels: Labels) -> Self {
        let (removals, counters, answered, failed) = Default::default();
        Self { own: Own { shared: shared.clone(), labels, removals }, counters, answered, failed }
    }

    pub fn count(&self, protocol: &'static str, status: u16) {
        self.add(
            ("requests", "Inference requests, and any other request that failed"),
            protocol,
            status,
        );
        match status {
            400.. => self.count_error(protocol, status),
            _ => _ = self.answered.fetch_add(1, Relaxed),
        }
    }

    pub fn count_error(&self, protocol: &'static str, status: u16) {
        self.add(("errors", "Requests that failed"), protocol, status);
        self.failed.fetch_add(1, Relaxed);
    }

    fn add(&self, about: About, protocol: &'static str, status: u16) {
        let Own { shared, labels, removals } = &self.own;
        let new = || {
            let labels = (labels.clone(), ([("protocol", protocol)], [("status", status)]));
            shared.lock().families.series(about, Counter::default, labels, &mut removals.lock())
        };
        self.counters.lock().entry((status, protocol, about.0)).or_insert_with(new).inc();
    }
}

/// One model's series, looked up once.
pub struct ModelMetrics {
    pub requests: Requests,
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
    worker_restarts: OnceLock<Counter>,
}

impl ModelMetrics {
    fn new(requests: Requests) -> Self {
        let (own, counts) = (&requests.own, || Histogram::new(exponential_buckets(1.0, 2.0, 13)));
        Self {
            decode: own.stage("decode"),
            queue: own.stage("queue"),
            inference: own.stage("inference"),
            encode: own.stage("encode"),
            batch_rows: Measure::new(
                own.histogram(("batch_rows", "Rows in each forward call"), counts),
            ),
            batch_requests: own
                .histogram(("batch_requests", "Requests in each forward call"), counts),
            queue_depth: own.gauge(("queue_depth", "Requests that wait for the model")),
            non_finite: own
                .counter(("non_finite_values", "Numbers that were sent as null in JSON")),
            bad_records: own.counter(("bad_records", "Records that got an error line")),
            generation: OnceLock::new(),
            adapters: OnceLock::new(),
            worker_restarts: OnceLock::new(),
            requests,
        }
    }

    pub fn with_generation(&self) -> Arc<GenerationMetrics> {
        self.generation.get_or_init(|| Arc::new(GenerationMetrics::new(&self.requests.own))).clone()
    }

    pub fn worker_restarts(&self) -> &Counter {
        self.worker_restarts.get_or_init(|| {
            self.requests.own.counter((
                "worker_restarts",
                "Python workers that died, or were killed for being late",
            ))
        })
    }

    pub fn with_adapters(&self) -> Arc<AdapterMetrics> {
        self.adapters.get_or_init(|| Arc::new(AdapterMetrics::new(&self.requests.own))).clone()
    }
}

fn wide_histogram() -> Histogram {
    Histogram::new(exponential_buckets(1.0 / 256.0, 2.0, 20))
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
        let shared =
            Arc::new(Mutex::new(Shared { families: Families::new(), models: HashMap::new() }));
        Self { unrouted: Arc::new(Requests::new(&shared, labels("", ""))), shared }
    }

    /// Call it for one name at a time.
    pub fn for_model(&self, name: &str, version: Option<&str>) -> Arc<ModelMetrics> {
        let labels = labels(name, version.unwrap_or_default());
        let known = {
            let models = &mut self.shared.lock().models;
            let known = models.get(&labels).and_then(Weak::upgrade);
            // Otherwise the last one, while it is dropped, would take the new one's series along.
            known.ok_or_else(|| models.remove(&labels))
        };
        known.unwrap_or_else(|_| {
            let model = Arc::new(ModelMetrics::new(Requests::new(&self.shared, labels.clone())));
            self.shared.lock().models.insert(labels, Arc::downgrade(&model));
            model
        })
    }

    pub fn requests<'a>(&'a self, model: Option<&'a ModelMetrics>) -> &'a Requests {
        model.map_or(&self.unrouted, |model| &model.requests)
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = encode(&mut text, &self.shared.lock().families.registry);
        text
    }
}

fn labels(name: &str, version: &str) -> Labels {
    // The encoder writes label values as they are, and a folder's name can hold anything.
    [("model", name.replace(['"', '\\', '\n'], "_")), ("version", version.to_owned())]
}

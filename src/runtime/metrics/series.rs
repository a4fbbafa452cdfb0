//! Families of series, and the way each is taken out again when its model goes.

use std::{any::Any, collections::HashMap, fmt::Debug, hash::Hash, sync::Arc, time::Instant};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::{EncodeLabelSet, EncodeMetric},
    metrics::{
        TypedMetric,
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

pub type Labels = [(&'static str, String); 2];

pub struct Families {
    pub registry: Registry,
    by_name: HashMap<&'static str, Box<dyn Any + Send + Sync>>,
}

impl Families {
    pub fn new() -> Self {
        Self { registry: Registry::with_prefix("berth"), by_name: HashMap::new() }
    }
}

/// Makes one model's series, and remembers how to remove them.
pub struct SeriesSet {
    families: Arc<Mutex<Families>>,
    pub labels: Labels,
    removals: Mutex<Vec<Box<dyn FnOnce() + Send + Sync>>>,
}

impl SeriesSet {
    pub fn new(families: Arc<Mutex<Families>>, labels: Labels) -> Self {
        Self { families, labels, removals: Mutex::default() }
    }

    /// Registers a family the first time that it is asked for, so that each is named in one place.
    pub fn get<L, M>(&self, name: &'static str, help: &str, new: fn() -> M, labels: L) -> M
    where
        L: Clone + Hash + Eq + EncodeLabelSet + Debug + Send + Sync + 'static,
        M: Clone + EncodeMetric + TypedMetric + Debug + Send + Sync + 'static,
    {
        let mut families = self.families.lock();
        let known = families.by_name.get(name);
        let known = known.and_then(|family| family.downcast_ref::<Family<L, M>>()).cloned();
        let family = known.unwrap_or_else(|| {
            let family = Family::new_with_constructor(new);
            families.registry.register(name, help, family.clone());
            families.by_name.insert(name, Box::new(family.clone()));
            family
        });
        let series = family.get_or_create_owned(&labels);
        self.removals.lock().push(Box::new(move || _ = family.remove(&labels)));
        series
    }

    pub fn counter(&self, name: &'static str, help: &str) -> Counter {
        self.get(name, help, Counter::default, self.labels.clone())
    }

    pub fn gauge(&self, name: &'static str, help: &str) -> Gauge {
        self.get(name, help, Gauge::default, self.labels.clone())
    }

    pub fn histogram(&self, name: &'static str, help: &str, new: fn() -> Histogram) -> Histogram {
        self.get(name, help, new, self.labels.clone())
    }

    pub fn wide_histogram(&self, name: &'static str, help: &str) -> Histogram {
        self.histogram(name, help, || Histogram::new(exponential_buckets(1.0 / 256.0, 2.0, 20)))
    }

    pub fn stage(&self, stage: &'static str) -> Measure {
        let help = "Time in decode, queue, inference and encode";
        let labels = (self.labels.clone(), [("stage", stage)]);
        Measure::new(self.get("stage_seconds", help, seconds, labels))
    }

    pub fn remove_all(&mut self) {
        self.removals.get_mut().drain(..).for_each(|remove| remove());
    }
}

pub fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(1.0 / 65536.0, 2.0, 23))
}

/// A histogram, with the sum and count of what it has seen.
pub struct Measure {
    pub(super) histogram: Histogram,
    total: Mutex<Tally>,
    /// The total when its mean was last taken.
    taken: Mutex<Tally>,
}

#[derive(Default, Clone, Copy)]
pub struct Tally {
    pub sum: f64,
    pub count: f64,
}

impl Measure {
    pub(super) fn new(histogram: Histogram) -> Self {
        Self { histogram, total: Mutex::default(), taken: Mutex::default() }
    }

    pub fn observe(&self, value: f64) {
        self.histogram.observe(value);
        let mut total = self.total.lock();
        total.sum += value;
        total.count += 1.0;
    }

    pub fn total(&self) -> Tally {
        *self.total.lock()
    }

    pub fn take_mean(&self) -> f64 {
        let total = self.total();
        let before = std::mem::replace(&mut *self.taken.lock(), total);
        (total.sum - before.sum) / (total.count - before.count).max(1.0)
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

/// The encoder writes it as it is, and a folder's name can hold anything.
pub fn label_value(text: &str) -> String {
    text.replace(['"', '\\', '\n'], "_")
}

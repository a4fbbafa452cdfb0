//! The series of a model that can have adapters.

use std::collections::HashMap;

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};

use super::series::{self, SeriesSet, label_value};

/// How many of a model's adapters get series of their own. The first to be asked do.
const MAX_NAMED: usize = 100;
const OTHERS: &str = "(others)";

struct OfAdapter {
    latency: Histogram,
    by_status: HashMap<u16, Counter>,
}

pub struct AdapterMetrics {
    pub in_batch: Histogram,
    pub loads: Counter,
    pub failures: Counter,
    pub evictions: Counter,
    pub resident: Gauge,
    by_name: Mutex<HashMap<String, OfAdapter>>,
}

impl AdapterMetrics {
    pub(super) fn new(series: &SeriesSet) -> Self {
        let in_batch = "Different adapters in each forward call, with the base as one";
        Self {
            in_batch: series.wide_histogram("batch_adapters", in_batch),
            loads: series.counter("adapter_loads", "Adapters that were loaded"),
            failures: series.counter("adapter_load_failures", "Adapters that could not be loaded"),
            evictions: series
                .counter("adapter_evictions", "Adapters that were unloaded to make room"),
            resident: series.gauge("adapters_resident", "Adapters in memory"),
            by_name: Mutex::default(),
        }
    }

    pub(super) fn count(&self, series: &SeriesSet, name: &str, status: u16, seconds: f64) {
        let mut by_name = self.by_name.lock();
        let has_own = by_name.len() < MAX_NAMED || by_name.contains_key(name);
        let name = if has_own { name } else { OTHERS };
        let labels = || (series.labels.clone(), [("adapter", label_value(name))]);
        let own = by_name.entry(name.to_owned()).or_insert_with(|| {
            let help = "Time until a reply starts, by adapter";
            let latency = series.get("adapter_request_seconds", help, series::seconds, labels());
            OfAdapter { latency, by_status: HashMap::new() }
        });
        own.latency.observe(seconds);
        let new = || {
            let labels = (labels(), [("status", status)]);
            series.get("adapter_requests", "Requests by adapter", Counter::default, labels)
        };
        own.by_status.entry(status).or_insert_with(new).inc();
    }
}

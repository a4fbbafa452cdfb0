//! The series of a model that can have adapters.

use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};

use super::{Own, wide_histogram};

pub struct AdapterMetrics {
    pub in_batch: Histogram,
    pub loads: Counter,
    pub failures: Counter,
    pub evictions: Counter,
    pub resident: Gauge,
}

impl AdapterMetrics {
    pub(super) fn new(own: &Own) -> Self {
        let in_batch =
            ("batch_adapters", "Different adapters in each forward call, with the base as one");
        Self {
            in_batch: own.histogram(in_batch, wide_histogram),
            loads: own.counter(("adapter_loads", "Adapters that were loaded")),
            failures: own.counter(("adapter_load_failures", "Adapters that could not be loaded")),
            evictions: own
                .counter(("adapter_evictions", "Adapters that were unloaded to make room")),
            resident: own.gauge(("adapters_resident", "Adapters in memory")),
        }
    }
}

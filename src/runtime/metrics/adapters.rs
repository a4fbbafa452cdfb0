//! The series of a model that can have adapters.

use prometheus_client::metrics::{counter::Counter, gauge::Gauge, histogram::Histogram};

use super::series::SeriesSet;

pub struct AdapterMetrics {
    pub in_batch: Histogram,
    pub loads: Counter,
    pub failures: Counter,
    pub evictions: Counter,
    pub resident: Gauge,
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
        }
    }
}

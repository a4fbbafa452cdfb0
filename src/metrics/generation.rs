//! The series of a model that generates text, and of its adapters.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use super::{Measure, ModelLabels};

pub struct GenerationMetrics {
    pub first_token: Measure,
    pub token_rate: Measure,
    pub batch_adapters: Histogram,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub preemptions: Counter,
    pub adapter_loads: Counter,
    pub adapter_failures: Counter,
    pub adapter_evictions: Counter,
    pub running: Gauge,
    pub cache_used: Gauge,
    pub cache_capacity: Gauge,
    pub adapters_resident: Gauge,
}

const HISTOGRAMS: [(&str, &str); 3] = [
    ("time_to_first_token_seconds", "From a request's arrival to each answer's first token"),
    ("tokens_per_second", "Each answer's rate after its first token"),
    ("batch_adapters", "Different adapters in each forward call, with the base as one"),
];
const COUNTERS: [(&str, &str); 7] = [
    ("prompt_tokens", "Tokens in prompts"),
    ("cached_prompt_tokens", "Prompt tokens that came from the prefix cache"),
    ("generated_tokens", "Tokens that were generated"),
    ("preemptions", "Sequences that gave up their KV cache, to be computed again"),
    ("adapter_loads", "Adapters that were loaded"),
    ("adapter_load_failures", "Adapters that could not be loaded"),
    ("adapter_evictions", "Adapters that were unloaded to make room"),
];
const GAUGES: [(&str, &str); 4] = [
    ("running_sequences", "Sequences that hold part of the KV cache"),
    ("kv_cache_used_tokens", "The part of the KV cache that running sequences hold"),
    ("kv_cache_capacity_tokens", "What the KV cache may grow to"),
    ("adapters_resident", "Adapters in memory"),
];

pub struct Families {
    histograms: [Family<ModelLabels, Histogram>; 3],
    counters: [Family<ModelLabels, Counter>; 7],
    gauges: [Family<ModelLabels, Gauge>; 4],
}

impl Families {
    pub fn register(registry: &mut Registry) -> Self {
        fn add<M: Metric + Clone>(
            registry: &mut Registry,
            (name, help): (&str, &str),
            family: M,
        ) -> M {
            registry.register(name, help, family.clone());
            family
        }
        let wide: fn() -> Histogram = || Histogram::new(exponential_buckets(1.0 / 256.0, 2.0, 20));
        Self {
            histograms: HISTOGRAMS
                .map(|about| add(registry, about, Family::new_with_constructor(wide))),
            counters: COUNTERS.map(|about| add(registry, about, Family::default())),
            gauges: GAUGES.map(|about| add(registry, about, Family::default())),
        }
    }

    pub fn for_model(&self, labels: &ModelLabels) -> GenerationMetrics {
        let [first_token, token_rate, batch_adapters] =
            self.histograms.each_ref().map(|family| family.get_or_create_owned(labels));
        let [
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            preemptions,
            adapter_loads,
            adapter_failures,
            adapter_evictions,
        ] = self.counters.each_ref().map(|family| family.get_or_create_owned(labels));
        let [running, cache_used, cache_capacity, adapters_resident] =
            self.gauges.each_ref().map(|family| family.get_or_create_owned(labels));
        GenerationMetrics {
            first_token: Measure::new(first_token),
            token_rate: Measure::new(token_rate),
            batch_adapters,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            preemptions,
            adapter_loads,
            adapter_failures,
            adapter_evictions,
            running,
            cache_used,
            cache_capacity,
            adapters_resident,
        }
    }
}

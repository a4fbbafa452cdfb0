//! The series of a model that generates text.

use prometheus_client::metrics::{counter::Counter, gauge::Gauge};

use super::series::{Measure, SeriesSet};

pub struct GenerationMetrics {
    pub first_token: Measure,
    pub token_rate: Measure,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub drafted_tokens: Counter,
    pub accepted_tokens: Counter,
    pub preemptions: Counter,
    pub running: Gauge,
    pub cache_used: Gauge,
    pub cache_capacity: Gauge,
}

impl GenerationMetrics {
    pub(super) fn new(series: &SeriesSet) -> Self {
        let measure = |name, help| Measure::new(series.wide_histogram(name, help));
        Self {
            first_token: measure(
                "time_to_first_token_seconds",
                "From a request's arrival to each answer's first token",
            ),
            token_rate: measure("tokens_per_second", "Each answer's rate after its first token"),
            prompt_tokens: series.counter("prompt_tokens", "Tokens in prompts"),
            cached_tokens: series
                .counter("cached_prompt_tokens", "Prompt tokens that came from the prefix cache"),
            generated_tokens: series.counter("generated_tokens", "Tokens that were generated"),
            drafted_tokens: series.counter("draft_tokens", "Tokens that speculation guessed"),
            accepted_tokens: series
                .counter("accepted_draft_tokens", "Guessed tokens that were right"),
            preemptions: series.counter(
                "preemptions",
                "Sequences that gave up their KV cache, to be computed again",
            ),
            running: series.gauge("running_sequences", "Sequences that hold part of the KV cache"),
            cache_used: series.gauge(
                "kv_cache_used_tokens",
                "The part of the KV cache that running sequences hold",
            ),
            cache_capacity: series
                .gauge("kv_cache_capacity_tokens", "What the KV cache may grow to"),
        }
    }
}

//! A generator's series under vLLM's names, which routers and autoscalers read.

use std::{fmt, sync::Arc, time::SystemTime};

use berth_core::cache::BLOCK_TOKENS;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{counter::ConstCounter, gauge::ConstGauge, histogram::Histogram},
};

use super::{generation::GenerationMetrics, series::label_value};

pub struct Generator {
    pub name: String,
    pub generation: Arc<GenerationMetrics>,
    pub queue_depth: i64,
    pub queue_seconds: Histogram,
    /// Those in memory. A router sends their requests here, as it does for those that vLLM runs.
    pub adapters: Vec<String>,
    pub max_adapters: usize,
}

pub struct Generators(pub Vec<Generator>);

type Labels = Vec<(&'static str, String)>;

impl fmt::Debug for Generators {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Generators")
    }
}

impl Generators {
    /// `series` gives each generator's further labels, and its value.
    fn family<M: EncodeMetric>(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        name: &str,
        series: impl Fn(&Generator, &GenerationMetrics) -> (Labels, M),
    ) -> fmt::Result {
        let of_model = |model: &Generator| {
            let (mut labels, metric) = series(model, &model.generation);
            labels.extend([("engine", "0".into()), ("model_name", label_value(&model.name))]);
            (labels, metric)
        };
        let all = Vec::from_iter(self.0.iter().map(of_model));
        let Some((_, first)) = all.first() else { return Ok(()) };
        let name = format!("vllm:{name}");
        let mut family =
            encoder.encode_descriptor(&name, "As vLLM has it.", None, first.metric_type())?;
        all.iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(labels)?))
    }
}

impl Collector for Generators {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let encoder = &mut encoder;
        let gauge = |value: f64| (Labels::new(), ConstGauge::new(value));
        let counter = |value: u64| (Labels::new(), ConstCounter::new(value));
        self.family(encoder, "num_requests_running", |_, own| gauge(own.running.get() as f64))?;
        self.family(encoder, "num_requests_waiting", |model, _| gauge(model.queue_depth as f64))?;
        // The second is its older name.
        for name in ["kv_cache_usage_perc", "gpu_cache_usage_perc"] {
            self.family(encoder, name, |_, own| {
                gauge(own.cache_used.get() as f64 / own.cache_capacity.get().max(1) as f64)
            })?;
        }
        for name in ["prompt_tokens", "prefix_cache_queries"] {
            self.family(encoder, name, |_, own| counter(own.prompt_tokens.get()))?;
        }
        self.family(encoder, "prefix_cache_hits", |_, own| counter(own.cached_tokens.get()))?;
        self.family(encoder, "generation_tokens", |_, own| counter(own.generated_tokens.get()))?;
        self.family(encoder, "num_preemptions", |_, own| counter(own.preemptions.get()))?;
        self.family(encoder, "time_to_first_token_seconds", |_, own| {
            (Labels::new(), own.first_token.histogram.clone())
        })?;
        self.family(encoder, "request_queue_time_seconds", |model, _| {
            (Labels::new(), model.queue_seconds.clone())
        })?;
        self.family(encoder, "cache_config_info", |_, own| {
            let blocks = own.cache_capacity.get() as usize / BLOCK_TOKENS;
            let labels = [("block_size", BLOCK_TOKENS), ("num_gpu_blocks", blocks)];
            (labels.map(|(name, count)| (name, count.to_string())).into(), ConstGauge::new(1.0))
        })?;
        // Of several series, a router takes the one with the latest time.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        self.family(encoder, "lora_requests_info", |model, _| {
            let labels = vec![
                ("max_lora", model.max_adapters.to_string()),
                ("running_lora_adapters", label_value(&model.adapters.join(","))),
                ("waiting_lora_adapters", String::new()),
            ];
            (labels, ConstGauge::new(now))
        })
    }
}

//! A line a minute about each model, for SageMaker, which scrapes `/metrics` only if asked to.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use berth_serve::registry::Registry;

pub async fn log_every_minute(registry: Arc<Registry>) {
    let rounded = |value: f64| (value * 1e3).round() / 1e3;
    loop {
        tokio::time::sleep(Duration::from_secs(60)).await;
        for model in registry.all() {
            let metrics = &model.metrics;
            let answered = metrics.requests.answered.swap(0, Relaxed);
            let failed = metrics.requests.failed.swap(0, Relaxed);
            // A multi-model endpoint may hold thousands.
            if !registry.has_default() && answered + failed == 0 {
                continue;
            }
            let generation = metrics.generation.get();
            tracing::info!(
                model = model.name,
                version = model.version,
                answered,
                failed,
                queue_depth = metrics.queue_depth.get(),
                mean_batch_rows = rounded(metrics.batch_rows.take_mean()),
                mean_queue_ms = rounded(1e3 * metrics.queue.take_mean()),
                mean_inference_ms = rounded(1e3 * metrics.inference.take_mean()),
                mean_first_token_ms =
                    generation.map(|text| rounded(1e3 * text.first_token.take_mean())),
                mean_tokens_per_second =
                    generation.map(|text| rounded(text.token_rate.take_mean())),
                kv_cache_used_tokens = generation.map(|text| text.cache_used.get()),
                adapters_resident = metrics.adapters.get().map(|adapters| adapters.resident.get()),
                "the last minute"
            );
        }
    }
}

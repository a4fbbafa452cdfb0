//! What the status page shows. Its plots are the differences between two of these.

use berth_runtime::metrics::Tally;
use serde_json::{Value, json};

use crate::{
    app::App,
    clock::seconds_since_1970,
    registry::{Model, resident_memory},
};

/// A multi-model server may hold thousands, and a model as many adapters.
const MAX_SHOWN: usize = 200;

impl App {
    pub fn status(&self) -> Value {
        let models = self.registry.all();
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "is_ready": self.health.ready().is_ok(),
            "uptime": seconds_since_1970().saturating_sub(self.started),
            "threads": self.settings.threads,
            "memory": {
                "resident": resident_memory().map(|size| size.0),
                "requests": self.memory.held(),
                "for_requests": self.memory.limit(),
            },
            "model_count": models.len(),
            "models": Value::from_iter(models.iter().take(MAX_SHOWN).map(|model| status_of(model))),
            "errors": self.failures.all(),
        })
    }
}

fn status_of(model: &Model) -> Value {
    let metrics = &model.metrics;
    let tally = |Tally { sum, count }| json!({"sum": sum, "count": count});
    let (answered, failed) = metrics.requests.totals();
    let shares = model.placement.device_ids.iter().cycle().zip(&model.shares);
    let shares = shares.map(|(device, share)| {
        json!({"device": device.to_string(), "weights": share.weights.0, "kv_cache": share.kv_cache.0, "adapters": share.adapters.0})
    });
    let cache = metrics
        .generation
        .get()
        .map(|text| json!({"used": text.cache_used.get(), "capacity": text.cache_capacity.get()}));
    json!({
        "name": model.name,
        "version": model.version,
        "kind": model.services.info.platform,
        "task": model.task().map(|task| task.to_string()),
        "source": model.url(),
        "memory": Value::from_iter(shares),
        "kv_cache": cache,
        "answered": answered,
        "failed": failed,
        "queue": metrics.queue_depth.get(),
        "latency": tally(metrics.latency.total()),
        "batch": tally(metrics.batch_rows.total()),
        "adapters": model.adapters.as_ref().map(|adapters| adapters.overview(MAX_SHOWN)),
    })
}

//! What all requests share, whether they come from a server or from a batch job.

use std::{sync::Arc, time::SystemTime};

use berth_config::Settings;
use berth_runtime::{health::Health, metrics::Metrics};

use crate::{
    pool::Pool,
    registry::{Model, Registry},
    request_memory::RequestMemory,
};

pub struct App {
    pub settings: Arc<Settings>,
    pub registry: Arc<Registry>,
    pub metrics: Metrics,
    pub health: Arc<Health>,
    pub pool: Pool,
    pub memory: Arc<RequestMemory>,
    /// In seconds since 1970.
    pub started: u64,
}

impl App {
    pub(crate) fn new(
        settings: Arc<Settings>,
        registry: Arc<Registry>,
        metrics: Metrics,
        health: Arc<Health>,
    ) -> Self {
        let queue_length = |model: &Arc<Model>| {
            // A generator's running requests have places of their own, beside its queue.
            let running =
                model.services.generate.as_ref().map_or(0, |_| model.settings.max_batch_size);
            model.settings.max_queue.value.saturating_add(running)
        };
        let waiting = registry.all().iter().map(queue_length).reduce(usize::saturating_add);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            pool: Pool::new(cores, waiting.unwrap_or(settings.usual.max_queue.value)),
            memory: RequestMemory::new(registry.request_memory(&settings)),
            started: seconds_since_1970(),
            settings,
            registry,
            metrics,
            health,
        }
    }
}

pub fn seconds_since_1970() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

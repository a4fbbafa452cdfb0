//! What all requests share, whether they come from a server or from a batch job.

use std::sync::Arc;

use berth_config::{Settings, Speed};
use berth_core::memory::Ledger;
use berth_runtime::{health::Health, metrics::Metrics};
use tokio::sync::OnceCell;

use crate::{
    clock::seconds_since_1970,
    failures::Failures,
    pool::ModelTurns,
    registry::{Model, Registry},
    sessions::Sessions,
};

pub struct App {
    pub settings: Arc<Settings>,
    pub registry: Arc<Registry>,
    pub metrics: Metrics,
    pub health: Arc<Health>,
    /// For work on requests whose model is not known yet.
    pub(crate) turns: ModelTurns,
    pub memory: Arc<Ledger>,
    pub sessions: Sessions,
    pub(crate) failures: Failures,
    /// The default model's, on records.
    pub(crate) speed: OnceCell<Option<Speed>>,
    /// In seconds since 1970.
    pub started: u64,
    /// Its requests are berth's own, and are neither logged nor counted.
    pub(crate) is_private: bool,
}

impl App {
    pub(crate) fn new(
        settings: Arc<Settings>,
        registry: Arc<Registry>,
        metrics: Metrics,
        health: Arc<Health>,
    ) -> Self {
        Self {
            turns: ModelTurns::new(settings.usual.max_queue.value),
            memory: registry.ledger(),
            sessions: Sessions::default(),
            failures: Failures::default(),
            speed: OnceCell::new(),
            started: seconds_since_1970(),
            is_private: false,
            settings,
            registry,
            metrics,
            health,
        }
    }

    /// A private app, in which this is the default model and its only version.
    pub fn with_only(&self, model: Arc<Model>) -> Arc<Self> {
        let registry = self.registry.with_only(model);
        let app =
            Self::new(self.settings.clone(), registry, self.metrics.clone(), self.health.clone());
        Arc::new(Self { is_private: true, ..app })
    }

    pub fn render_metrics(&self) -> String {
        let generator = |model: Arc<Model>| {
            let adapters = model.adapters.as_ref().map(|all| all.resident()).unwrap_or_default();
            let max_adapters = model.settings.adapters.max_count.value;
            model.metrics.as_generator(model.shown_name(), adapters, max_adapters)
        };
        let models = self.registry.latest().into_iter();
        self.metrics.render(
            models
                .filter(|model| model.services.generate.is_some())
                .filter_map(generator)
                .collect(),
        )
    }
}

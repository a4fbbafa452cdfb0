//! From models that have been found to models that can answer.

use std::{
    collections::{HashMap, hash_map},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Model,
    checkpoints::{self, Checkpoint},
    discover::Found,
    locate::Origin,
    memory::{Budget, Demand, Lease, Share},
    scripts,
};
use crate::{
    config::{Device, Limit, ModelSettings, Models, Settings},
    engine::{self, Lane},
    error::{Failure, Kind},
    handler::Context,
    health::Health,
    metrics::Metrics,
    store::Store,
};

pub struct Wanted {
    pub found: Found,
    pub name: String,
    pub origin: Origin,
}

/// What has been read of a model before its weights are.
enum Opened {
    Script,
    Checkpoint(Checkpoint),
}

struct Planned {
    wanted: Wanted,
    settings: ModelSettings,
    opened: Opened,
}

pub struct Loader {
    pub settings: Arc<Settings>,
    pub store: Store,
    metrics: Metrics,
    health: Arc<Health>,
    budget: Budget,
    lanes: Mutex<HashMap<Device, Lane>>,
}

impl Loader {
    pub fn new(settings: Arc<Settings>, metrics: Metrics, health: Arc<Health>) -> Self {
        let store = Store::new(settings.cache_dir.clone(), settings.cache_size);
        Self {
            store,
            metrics,
            health,
            budget: Budget::new(settings.memory_limit),
            lanes: Mutex::default(),
            settings,
        }
    }

    /// All of them, or none. `files` holds their sources in the cache, and no adapter may take one
    /// of `model_names`. [`Budget::lease`] explains `replaced`.
    pub async fn load(
        &self,
        mut wanted: Vec<Wanted>,
        files: Store,
        model_names: &[String],
        replaced: Option<&[Share]>,
    ) -> Result<Vec<Arc<Model>>, Failure> {
        wanted.sort_by_key(|model| model.found.version);
        let (mut planned, mut demands, files) = (Vec::new(), Vec::new(), Arc::new(files));
        for model in wanted {
            let settings = self.settings.clone();
            let (model, demand) = blocking(move || plan(model, &settings)).await?;
            planned.push(model);
            demands.push(demand);
        }
        let (leases, mut models) = (self.budget.lease(demands, replaced)?, Vec::new());
        for (model, lease) in planned.into_iter().zip(leases) {
            let heading = cannot_serve(&model.wanted, &self.settings);
            let timeout = model.settings.load_timeout.clone();
            let loading =
                within(&timeout, "loading", self.load_one(model, lease, &files, model_names));
            models.push(Arc::new(loading.await.map_err(|failure| failure.under(heading))?));
        }
        Ok(models)
    }

    async fn load_one(
        &self,
        planned: Planned,
        lease: Lease,
        files: &Arc<Store>,
        model_names: &[String],
    ) -> Result<Model, Failure> {
        let Planned { wanted: Wanted { found, name, origin }, settings, opened } = planned;
        let (started, share) = (Instant::now(), lease.share.clone());
        let (device, version) = (share.device, found.version.map(|number| number.to_string()));
        let metrics = self.metrics.for_model(&name, version.as_deref());
        let context = Context {
            name: name.clone(),
            settings: settings.clone(),
            device,
            lane: self.lane(device)?,
            metrics: metrics.clone(),
            health: self.health.clone(),
            _lease: Box::new(lease),
        };
        let (servable, adapters) = match opened {
            Opened::Script => (scripts::load(&found, context).await?, None),
            Opened::Checkpoint(checkpoint) => {
                checkpoints::load(&found, checkpoint, &share, context, files, model_names).await?
            }
        };
        tracing::info!(model = name, version = found.version, %device, file = %found.file.display(), "loaded in {:.1?}", started.elapsed());
        let (Found { file, alias, kind, .. }, _files) = (found, files.clone());
        Ok(Model {
            name,
            version,
            alias,
            kind,
            file,
            settings,
            metrics,
            servable,
            adapters,
            origin,
            share,
            _files,
        })
    }

    fn lane(&self, device: Device) -> Result<Lane, Failure> {
        match self.lanes.lock().entry(device) {
            hash_map::Entry::Occupied(lane) => Ok(lane.get().clone()),
            hash_map::Entry::Vacant(place) => Lane::spawn(device, self.settings.threads)
                .map(|lane| place.insert(lane).clone())
                .map_err(|error| Failure::new(format!("cannot start a thread: {error}"))),
        }
    }
}

fn plan(wanted: Wanted, server: &Settings) -> Result<(Planned, Demand), Failure> {
    let Wanted { found, name, origin } = &wanted;
    let settings = server.for_model(&found.folders, found.kind, origin.takes_adapter_flags)?;
    for origin in settings.layers.without_effect_on(found.kind) {
        tracing::warn!(model = name, "{origin} has no effect on this kind of model");
    }
    let device = engine::choose_device(settings.device, server.require_gpu)?;
    let (demand, opened) = match found.kind {
        Models::Tensors => (scripts::demand(name, &found.file, device), Opened::Script),
        _ => {
            let checkpoint = Checkpoint::open(found, &settings)
                .map_err(|failure| failure.under(cannot_serve(&wanted, server)))?;
            (checkpoint.demand(name, &settings, device), Opened::Checkpoint(checkpoint))
        }
    };
    Ok((Planned { wanted, settings, opened }, demand))
}

fn cannot_serve(Wanted { found, name, origin }: &Wanted, settings: &Settings) -> String {
    let source = origin
        .url
        .as_ref()
        .or(settings.model_dir.as_ref())
        .filter(|source| !found.file.starts_with(source));
    let source = source.map(|source| format!(", from {source}")).unwrap_or_default();
    format!("cannot serve model {name:?}: {}{source}", found.file.display())
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let panicked = |_| Failure::new("reading its files ended in a panic").of_kind(Kind::Internal);
    tokio::task::spawn_blocking(work).await.map_err(panicked)?
}

pub async fn within<T>(
    limit: &Limit<Duration>,
    what: &str,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = |_| Failure::new(format!("{what} took longer than {limit}")).of_kind(Kind::Deadline);
    tokio::time::timeout(limit.value, work).await.map_err(late)?
}

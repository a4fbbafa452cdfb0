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
    code::{Code, Dialect},
    discover::Found,
    locate::Origin,
    memory::{Budget, Demand, Lease, Share},
    python, scripts,
};
use crate::{
    checkpoint::package::{self, Contents},
    config::{Device, Limit, ModelSettings, Models, Settings},
    engine::{self, Lane},
    error::{Error, Failure, Kind},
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
    Tensors(scripts::Source),
    Checkpoint(Checkpoint),
    Python(Box<python::Plan>),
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
        mut files: Store,
        model_names: &[String],
        replaced: Option<&[Share]>,
    ) -> Result<Vec<Arc<Model>>, Failure> {
        wanted.sort_by_key(|model| model.found.version.clone());
        let (mut planned, mut demands) = (Vec::new(), Vec::new());
        for model in wanted {
            let (settings, heading) = (self.settings.clone(), cannot_serve(&model, &self.settings));
            let planning = blocking(move || {
                plan(model, &settings, &mut files).map(|planned| (planned, files))
            });
            let ((model, demand), held) = within(
                &self.settings.usual.load_timeout,
                &format!("{heading}: preparing it"),
                planning,
            )
            .await?;
            planned.push(model);
            demands.push(demand);
            files = held;
        }
        let files = Arc::new(files);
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
        let (device, version) = (share.device, found.version.as_ref().map(ToString::to_string));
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
            Opened::Tensors(source) => (scripts::load(&found, source, context).await?, None),
            Opened::Python(plan) => (plan.load(&found, context).await?, None),
            Opened::Checkpoint(checkpoint) => {
                checkpoints::load(&found, checkpoint, &share, context, files, model_names).await?
            }
        };
        tracing::info!(model = name, version, %device, file = %found.file.display(), "loaded in {:.1?}", started.elapsed());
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
            hash_map::Entry::Vacant(place) => {
                Ok(place.insert(Lane::spawn(device, self.settings.threads)?).clone())
            }
        }
    }
}

fn plan(
    mut wanted: Wanted,
    server: &Settings,
    store: &mut Store,
) -> Result<(Planned, Demand), Failure> {
    let heading = cannot_serve(&wanted, server);
    let Wanted { found, name, origin } = &mut wanted;
    let settings_of = |found: &Found| {
        server.for_model(&found.folders, &found.given, found.kind, origin.takes_adapter_flags)
    };
    let mut settings = settings_of(found)?;
    let mut device = engine::choose_device(settings.device, server.require_gpu)?;
    let mut open = |found: &Found, settings: &ModelSettings| {
        open(found, name, &mut device, settings, server, store)
    };
    let opened = match open(found, &settings) {
        Err(failure)
            if failure.kind() == Kind::Unimplemented
                && (settings.python.wants_pipeline || settings.text.task.is_some()) =>
        {
            tracing::info!(model = *name, reason = %Error::from(failure.clone()), "a transformers pipeline runs it");
            (found.kind, found.code) =
                (Models::Python, Some(Code::built_in(Dialect::Pipeline, &found.file, &found.file)));
            settings = settings_of(found)?;
            open(found, &settings)
                .map_err(|other| failure.line(format!("nor can transformers run it: {other}")))
        }
        Err(failure) if failure.kind() == Kind::Unimplemented => {
            Err(failure.line("to run it with transformers, in Python, set --pipeline or HF_TASK"))
        }
        opened => opened,
    };
    let (demand, opened) = opened.map_err(|failure| failure.under(heading))?;
    for origin in settings.layers.without_effect_on(found.kind) {
        tracing::warn!(model = *name, "{origin} has no effect on this kind of model");
    }
    if let Some((_, origin)) =
        settings.python.usual_workers.as_ref().filter(|_| found.kind != Models::Python)
    {
        tracing::warn!(
            model = *name,
            "{origin} has no effect: one copy of the model serves every request, on --threads threads"
        );
    }
    Ok((Planned { wanted, settings, opened }, demand))
}

/// Reads what comes before the weights. A compiled model may turn out to be for the CPU.
fn open(
    found: &Found,
    name: &str,
    device: &mut Device,
    settings: &ModelSettings,
    server: &Settings,
    store: &mut Store,
) -> Result<(Demand, Opened), Failure> {
    let mut in_python = |code: &Code, device| {
        python::Plan::new(code, found, name, device, settings, server, store).map(Box::new)
    };
    if let Some(code) = &found.code {
        return in_python(code, *device).map(|plan| (plan.demand(), Opened::Python(plan)));
    }
    if found.kind != Models::Tensors {
        if settings.python.wants_pipeline {
            return Err(Failure::new("--pipeline is set").of_kind(Kind::Unimplemented));
        }
        let checkpoint = Checkpoint::open(found, settings)?;
        return Ok((checkpoint.demand(name, settings, *device), Opened::Checkpoint(checkpoint)));
    }
    let source = match package::inspect(&found.file)? {
        Contents::Script => scripts::Source::Script,
        Contents::Compiled(package) => {
            let wanted = if package.is_for_gpu {
                settings.device.or(Some(Device::Cuda(0)))
            } else {
                settings.device.or(Some(Device::Cpu))
            };
            *device = engine::choose_device(wanted, server.require_gpu)?;
            if package.is_for_gpu != (*device != Device::Cpu) {
                return Err(Failure::new(format!(
                    "it was compiled for another kind of device than {device}"
                )));
            }
            scripts::Source::Compiled(package)
        }
        Contents::Exported => {
            let folder = crate::handler::python::absolute(&found.file).with_file_name("");
            let plan =
                in_python(&Code::built_in(Dialect::Exported, &found.file, &folder), *device)?;
            return Ok((plan.demand(), Opened::Tensors(scripts::Source::Exported(plan))));
        }
    };
    Ok((scripts::demand(name, found, settings, *device), Opened::Tensors(source)))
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

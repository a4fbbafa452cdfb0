//! From models that have been found to models that can answer.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use berth_checkpoint::package::Contents;
use berth_codec::workflow::Graph;
use berth_config::{Degree, MODEL_FILE, ModelSettings, Settings};
use berth_core::{
    device::{Device, DeviceId},
    error::{Error, Kind, Result, listed},
    kind::ModelKind,
};
use berth_runtime::{
    Context,
    health::Health,
    metrics::Metrics,
    python::{Package, absolute},
    service::{Info, Services},
};
use berth_store::Store;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::{
    Model,
    checkpoints::{self, Checkpoint},
    code::{Code, Dialect},
    found::Found,
    locate::Origin,
    memory::{Budget, Demand, Lease, Share},
    model::Workflow,
    placement::{Lanes, Placement},
    python, scripts,
    waiting::{blocking, within},
    workflows,
};

const LOADED_AT_ONCE: usize = 8;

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
    Graph(Arc<Graph>),
}

struct Planned {
    wanted: Wanted,
    settings: ModelSettings,
    placement: Placement,
    opened: Opened,
}

pub struct Loader {
    pub settings: Arc<Settings>,
    pub store: Store,
    package: Package,
    metrics: Metrics,
    health: Arc<Health>,
    pub budget: Budget,
    lanes: Lanes,
}

impl Loader {
    pub fn new(
        settings: Arc<Settings>,
        package: Package,
        metrics: Metrics,
        health: Arc<Health>,
    ) -> Self {
        let store = Store::new(settings.cache_dir.clone(), settings.cache_size);
        Self {
            store,
            package,
            metrics,
            health,
            budget: Budget::new(settings.memory_limit),
            lanes: Lanes::new(&settings),
            settings,
        }
    }

    /// All of them, or none. `files` holds their sources in the cache, and `others` are the models
    /// that stay beside them. [`Budget::lease`] explains `replaced`.
    pub async fn load(
        &self,
        mut wanted: Vec<Wanted>,
        mut files: Store,
        others: Vec<Arc<Model>>,
        replaced: Option<&[Share]>,
    ) -> Result<Vec<Arc<Model>>> {
        wanted.sort_by_key(|model| model.found.version.clone());
        let names =
            others.iter().map(|model| &model.name).chain(wanted.iter().map(|model| &model.name));
        let names = Vec::from_iter(names.cloned());
        self.check_graphs(&wanted, &others, &names)?;
        let (mut planned, mut demands) = (Vec::new(), Vec::new());
        for model in wanted {
            let (settings, heading) = (self.settings.clone(), cannot_serve(&model, &self.settings));
            let package = self.package;
            let planning = blocking(move || {
                plan(model, &settings, package, &mut files).map(|planned| (planned, files))
            });
            let ((model, own), held) = within(
                &self.settings.usual.load_timeout,
                &format!("{heading}: preparing it"),
                planning,
            )
            .await?;
            planned.push((model, own.len()));
            demands.extend(own);
            files = held;
        }
        self.lanes.divide_cores(
            planned.iter().flat_map(|(model, _)| model.placement.device_ids.clone()),
        )?;
        let (files, mut leases) =
            (&Arc::new(files), self.budget.lease(demands, replaced)?.into_iter());
        let with_leases = |(model, count)| (model, Vec::from_iter(leases.by_ref().take(count)));
        let (mut left, mut models) = (Vec::from_iter(planned.into_iter().map(with_leases)), others);
        let first_new = models.len();
        // A workflow waits for its models.
        while !left.is_empty() {
            let pending = Vec::from_iter(left.iter().map(|(model, _)| model.wanted.name.clone()));
            let waits = |model: &Planned| {
                model
                    .wanted
                    .found
                    .graph
                    .iter()
                    .flat_map(|graph| &graph.steps)
                    .any(|step| pending.contains(&step.model))
            };
            let waiting = Vec::from_iter(
                left.iter()
                    .filter(|(model, _)| waits(model))
                    .map(|(model, _)| model.wanted.name.clone()),
            );
            let (names, known) = (&names, &models);
            let ready = left.extract_if(.., |(model, _)| !waiting.contains(&model.wanted.name));
            let loading = Vec::from_iter(ready.map(|(model, leases)| async move {
                let heading = cannot_serve(&model.wanted, &self.settings);
                let timeout = model.settings.load_timeout.clone();
                let loading =
                    within(&timeout, "loading", self.load_one(model, leases, files, names, known));
                loading.await.map(Arc::new).map_err(|error| error.under(heading))
            }));
            if loading.is_empty() {
                return Err(Error::bad_input(format!("these form a cycle: {}", listed(waiting))));
            }
            // Unordered, so that a failure need not wait for a slow load before it.
            let numbered = loading
                .into_iter()
                .enumerate()
                .map(|(place, own)| own.map_ok(move |model| (place, model)));
            let loaded: BTreeMap<_, _> = stream::iter(Vec::from_iter(numbered))
                .buffer_unordered(LOADED_AT_ONCE)
                .try_collect()
                .await?;
            models.extend(loaded.into_values());
        }
        Ok(models.split_off(first_new))
    }

    fn check_graphs(
        &self,
        wanted: &[Wanted],
        others: &[Arc<Model>],
        names: &[String],
    ) -> Result<()> {
        let new = wanted.iter().map(|model| (&model.name, model.found.graph.as_ref()));
        let all =
            Vec::from_iter(others.iter().map(|model| (&model.name, model.graph())).chain(new));
        let graph_of = |name: &str| Some(&**all.iter().rfind(|(own, _)| *own == name)?.1?);
        for (model, graph) in
            wanted.iter().filter_map(|model| Some((model, model.found.graph.as_ref()?)))
        {
            workflows::check_names(&model.name, graph, names, &graph_of)
                .map_err(|error| error.under(cannot_serve(model, &self.settings)))?;
        }
        Ok(())
    }

    /// No adapter may take one of `model_names`.
    async fn load_one(
        &self,
        planned: Planned,
        leases: Vec<Lease>,
        files: &Arc<Store>,
        model_names: &[String],
        loaded: &[Arc<Model>],
    ) -> Result<Model> {
        let Planned { wanted: Wanted { found, name, origin }, settings, placement, opened } =
            planned;
        let (started, shares) =
            (Instant::now(), Vec::from_iter(leases.iter().map(|lease| lease.share.clone())));
        let version = found.version.as_ref().map(ToString::to_string);
        let metrics = self.metrics.for_model(&name, version.as_deref());
        let context = Context {
            name: name.clone(),
            settings: settings.clone(),
            replicas: self.lanes.replicas(&placement)?,
            metrics: metrics.clone(),
            health: self.health.clone(),
            _lease: Box::new(leases),
        };
        let mut workflow = None;
        let (services, adapters) = match opened {
            Opened::Graph(graph) => {
                let platform = if graph.is_ensemble { "ensemble" } else { "workflow" };
                workflow = Some(Workflow::new(graph, loaded).await?);
                (
                    Services { info: Info { platform, ..Info::default() }, ..Services::default() },
                    None,
                )
            }
            Opened::Tensors(source) => (scripts::load(&found, source, context).await?, None),
            Opened::Python(plan) => (plan.load(&found, context).await?, None),
            Opened::Checkpoint(checkpoint) => {
                checkpoints::load(&found, checkpoint, &shares, context, files, model_names).await?
            }
        };
        tracing::info!(model = name, version, device = %placement, file = %found.file.display(), "loaded in {:.1?}", started.elapsed());
        let (Found { file, alias, folders, .. }, _files) = (found, files.clone());
        Ok(Model {
            name,
            version,
            alias,
            file,
            folders,
            settings,
            metrics,
            services,
            workflow,
            adapters,
            origin,
            placement,
            shares,
            _files,
        })
    }
}

fn plan(
    mut wanted: Wanted,
    server: &Settings,
    package: Package,
    store: &mut Store,
) -> Result<(Planned, Vec<Demand>)> {
    let heading = cannot_serve(&wanted, server);
    let Wanted { found, name, origin } = &mut wanted;
    let settings_of = |found: &Found| {
        server.for_model(&found.folders, &found.given, found.kind, origin.takes_adapter_flags)
    };
    let mut settings = settings_of(found)?;
    let mut open = |found: &Found, settings: &ModelSettings| {
        open(found, name, settings, server, package, store)
    };
    let opened = match open(found, &settings) {
        Err(error)
            if error.kind == Kind::Unimplemented
                && (settings.python.wants_pipeline || settings.text.task.is_some()) =>
        {
            tracing::info!(model = *name, reason = %Error::from(error.clone()), "a transformers pipeline runs it");
            (found.kind, found.code) = (
                ModelKind::Python,
                Some(Code::built_in(Dialect::Pipeline, &found.file, &found.file)),
            );
            settings = settings_of(found)?;
            let mut opened = open(found, &settings);
            if let Ok((.., Opened::Python(plan))) = &mut opened {
                plan.instead_of = Some(error.clone());
            }
            opened.map_err(|other| python::nor_transformers(error, &other))
        }
        Err(error) if error.kind == Kind::Unimplemented => {
            Err(error.advise("to run it with transformers, in Python, set --pipeline or HF_TASK"))
        }
        opened => opened,
    };
    let (placement, demands, opened) = opened.map_err(|error| error.under(heading))?;
    // A workflow's models share its flags, so only its own file can be in vain.
    let own_file = found.file.join(MODEL_FILE).display().to_string();
    let unused = settings.layers.without_effect_on(found.kind);
    for origin in unused.filter(|origin| found.graph.is_none() || origin.ends_with(&own_file)) {
        tracing::warn!(model = *name, "{origin} has no effect on this kind of model");
    }
    if let Some((_, origin)) = settings
        .python
        .usual_workers
        .as_ref()
        .filter(|_| ![ModelKind::Python, ModelKind::Workflow].contains(&found.kind))
    {
        tracing::warn!(
            model = *name,
            "{origin} has no effect: one copy of the model serves every request, on --threads threads"
        );
    }
    Ok((Planned { wanted, settings, placement, opened }, demands))
}

/// Reads what comes before the weights, and decides where they go.
fn open(
    found: &Found,
    name: &str,
    settings: &ModelSettings,
    server: &Settings,
    package: Package,
    store: &mut Store,
) -> Result<(Placement, Vec<Demand>, Opened)> {
    if let Some(graph) = &found.graph {
        return Ok((Placement::default(), Vec::new(), Opened::Graph(graph.clone())));
    }
    let degree = if found.kind == ModelKind::Decoder {
        settings.tensor_parallel
    } else {
        Degree::Exactly(1)
    };
    let mut placement = Placement::new(&settings.devices, degree, server)?;
    let mut in_python = |code: &Code, opened: fn(Box<python::Plan>) -> Opened| {
        let plan =
            python::Plan::new(code, found, name, &placement, settings, server, package, store)?;
        Ok((placement.clone(), plan.demands(), opened(plan.into())))
    };
    if let Some(code) = &found.code {
        return in_python(code, Opened::Python);
    }
    if found.kind != ModelKind::Tensors {
        if settings.python.wants_pipeline {
            return Err(Error::new(Kind::Unimplemented, "--pipeline is set"));
        }
        let checkpoint = Checkpoint::open(found, settings)?;
        let demands = checkpoint.demands(name, settings, &placement)?;
        return Ok((placement, demands, Opened::Checkpoint(checkpoint)));
    }
    let source = match berth_checkpoint::package::inspect(&found.file)? {
        Contents::Script => scripts::Source::Script,
        Contents::Compiled(package) => {
            if settings.devices.is_empty() && !package.is_for_gpu {
                placement = Placement::new(&[DeviceId::Whole(Device::Cpu)], degree, server)?;
            }
            if package.is_for_gpu == placement.is_on_cpu() {
                return Err(Error::bad_input(format!(
                    "it was compiled for another kind of device than {placement}"
                )));
            }
            scripts::Source::Compiled(package)
        }
        Contents::Exported => {
            let folder = absolute(&found.file).with_file_name("");
            let code = Code::built_in(Dialect::Exported, &found.file, &folder);
            return in_python(&code, |plan| Opened::Tensors(scripts::Source::Exported(plan)));
        }
    };
    let demands = scripts::demands(name, found, settings, &placement);
    Ok((placement, demands, Opened::Tensors(source)))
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

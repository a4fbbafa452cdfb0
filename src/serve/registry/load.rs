//! From models that have been found to models that can answer.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use berth_checkpoint::decoder::is_causal;
use berth_checkpoint::package::Contents;
use berth_codec::workflow::{Graph, Step};
use berth_config::{Degree, MODEL_FILE, ModelSettings, Settings};
use berth_core::{
    bail,
    device::{Device, DeviceId},
    error::{Error, Kind, Result, listed},
    kind::ModelKind,
    ports::Port,
};
use berth_runtime::{
    Context,
    health::Health,
    metrics::Metrics,
    python::{Package, absolute},
    service::{Info, Services},
};
use berth_store::Store;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Model,
    causal_lm::{self, with_way_out},
    checkpoints::{self, Checkpoint},
    code::{Code, Dialect},
    found::Found,
    hooks::{self, Launcher},
    locate::Origin,
    memory::{Budget, Demand, Lease, Share},
    model::Workflow,
    placement::{Lanes, Placement},
    python::{self, WorkerPoolSpec},
    scripts,
    stamp::Stamp,
    waiting::{blocking, within},
    workflows,
};
use crate::pool::ModelTurns;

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
    Python(Box<WorkerPoolSpec>),
    CausalLm(Box<WorkerPoolSpec>),
    Graph(Arc<Graph>),
}

struct Planned {
    wanted: Wanted,
    settings: ModelSettings,
    /// Of weights that berth itself reads.
    stamp: Option<Stamp>,
    placement: Placement,
    opened: Opened,
    demands: Vec<Demand>,
    /// One for each demand, once all the models have been planned.
    leases: Vec<Lease>,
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
        let budget = Budget::new(settings.memory_limit, settings.request_memory);
        let lanes = Lanes::new(&settings);
        Self { settings, store, package, metrics, health, budget, lanes }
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
        let mut planned = Vec::new();
        for model in wanted {
            let what = format!("{}: preparing it", cannot_serve(&model, &self.settings));
            let settings = self.settings.clone();
            let package = self.package;
            let planning =
                blocking(move || Ok((plan(model, &settings, package, &mut files)?, files)));
            let (model, held) = within(&self.settings.usual.load_timeout, &what, planning).await?;
            planned.push(model);
            files = held;
        }
        self.lanes
            .divide_cores(planned.iter().flat_map(|model| model.placement.device_ids.clone()))?;
        let files = Arc::new(files);
        let demands = planned.iter().flat_map(|model| model.demands.clone()).collect();
        let mut leases = self.budget.lease(demands, replaced)?.into_iter();
        for model in &mut planned {
            model.leases = leases.by_ref().take(model.demands.len()).collect();
        }
        self.budget.review();
        let mut models = others;
        let first_new = models.len();
        while !planned.is_empty() {
            let waiting = waiting_workflows(&planned);
            let mut loading = Vec::new();
            let ready = planned.extract_if(.., |model| !waiting.contains(&model.wanted.name));
            for (position, mut model) in ready.enumerate() {
                let heading = cannot_serve(&model.wanted, &self.settings);
                let timeout = model.settings.load_timeout.clone();
                let stamp = model.stamp.take();
                let load = self.load_one(model, &files, &names, &models);
                loading.push(async move {
                    let loaded = within(&timeout, "loading", load).await;
                    let loaded = stamp.iter().try_for_each(Stamp::check).and(loaded);
                    let model = loaded.map_err(|error| error.under(heading));
                    model.map(|model| (position, Arc::new(model)))
                });
            }
            if loading.is_empty() {
                bail!("these form a cycle: {}", listed(waiting));
            }
            // Unordered, so that a failure need not wait for a slow load before it.
            let loaded: BTreeMap<_, _> =
                stream::iter(loading).buffer_unordered(LOADED_AT_ONCE).try_collect().await?;
            models.extend(loaded.into_values());
        }
        self.budget.review();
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
        let graph_of = |name: &str| Some(&**all.iter().rfind(|(known, _)| *known == name)?.1?);
        for model in wanted {
            let Some(graph) = &model.found.graph else { continue };
            workflows::check_names(&model.name, graph, names, &graph_of)
                .map_err(|error| error.under(cannot_serve(model, &self.settings)))?;
        }
        Ok(())
    }

    /// No adapter may take one of `model_names`.
    async fn load_one(
        &self,
        planned: Planned,
        files: &Arc<Store>,
        model_names: &[String],
        loaded: &[Arc<Model>],
    ) -> Result<Model> {
        let Planned { wanted, settings, placement, opened, leases, .. } = planned;
        let Wanted { found, name, origin } = wanted;
        let started = Instant::now();
        let shares = Vec::from_iter(leases.iter().map(|lease| lease.share.clone()));
        let version = found.version.as_ref().map(|version| version.text.clone());
        let metrics = self.metrics.for_model(&name, version.as_deref());
        let context = Context {
            name: name.clone(),
            settings: settings.clone(),
            replicas: self.lanes.replicas(&placement)?,
            metrics: metrics.clone(),
            health: self.health.clone(),
            ledger: self.budget.ledger.clone(),
            _lease: Box::new(leases),
        };
        let launcher = Launcher::new(&found, self.settings.clone(), self.package, &context);
        let mut hooks = None;
        let mut facts = Vec::new();
        if let Some(script) = found.hooks.as_ref().filter(|_| found.graph.is_none()) {
            let launcher = launcher.clone();
            let files = files.clone();
            let started = blocking(move || launcher.start(None, &files)).await;
            let origin = if script.path.exists() {
                script.path.display().to_string()
            } else {
                "the CUSTOM_ variables".to_owned()
            };
            hooks = Some(started.map_err(|error| {
                error.under(format!("its hooks from {origin} cannot be loaded"))
            })?);
            tracing::info!(model = name, "hooks run, from {origin}");
            facts.push(("hooks", origin));
        }
        let mut workflow = None;
        let (mut services, adapters) = match opened {
            Opened::Graph(graph) => {
                let platform = if graph.is_ensemble { "ensemble" } else { "workflow" };
                workflow = Some(Workflow::new(graph, loaded).await?);
                let info = Info { platform, ..Info::default() };
                (Services { info, ..Services::default() }, None)
            }
            Opened::Tensors(source) => (scripts::load(&found, source, context).await?, None),
            Opened::Python(pool) => {
                let is_vital = model_names.len() == 1 && !self.settings.multi_model;
                (pool.load(&found, is_vital, context).await?, None)
            }
            Opened::CausalLm(pool) => (causal_lm::load(&found, *pool, context).await?, None),
            Opened::Checkpoint(checkpoint) => {
                checkpoints::load(
                    &found,
                    checkpoint,
                    &shares,
                    context,
                    files,
                    launcher,
                    model_names,
                )
                .await?
            }
        };
        services.info.facts.extend(facts);
        // What reading the files has freed would otherwise stay until the allocator is next busy.
        mimalloc::collect(true);
        tracing::info!(model = name, version, device = %placement, file = %found.file.display(), "loaded in {:.1?}", started.elapsed());
        let Found { file, alias, folders, mut ports, triton, .. } = found;
        if ports.outputs.is_empty() {
            ports.outputs.extend(services.info.outputs.iter().cloned().map(Port::plain));
        }
        // A generator's running requests have places of their own, beside its queue.
        let running = if found.kind == ModelKind::Decoder { settings.max_batch_size } else { 0 };
        Ok(Model {
            turns: ModelTurns::new(settings.max_queue.value.saturating_add(running)),
            name,
            version,
            alias,
            file,
            folders,
            settings,
            metrics,
            services,
            ports: Arc::new(ports),
            triton,
            workflow,
            adapters,
            hooks,
            origin,
            placement,
            shares,
            _files: files.clone(),
        })
    }
}

/// The names of the workflows that must wait for another of these models.
fn waiting_workflows(planned: &[Planned]) -> Vec<String> {
    let models = planned.iter().map(|model| &model.wanted);
    let is_pending = |step: &Step| models.clone().any(|model| model.name == step.model);
    let waits = |graph: &Arc<Graph>| graph.steps.iter().any(is_pending);
    let waiting = models.clone().filter(|model| model.found.graph.iter().any(waits));
    waiting.map(|model| model.name.clone()).collect()
}

fn plan(
    mut wanted: Wanted,
    server: &Settings,
    package: Package,
    store: &mut Store,
) -> Result<Planned> {
    let heading = cannot_serve(&wanted, server);
    let Wanted { found, name, origin } = &mut wanted;
    let settings_of = |found: &Found| {
        let given = [&origin.given[..], &found.given].concat();
        server.for_model(
            &found.folders,
            &given,
            &found.weaker,
            found.kind,
            origin.takes_adapter_flags,
        )
    };
    let mut settings = settings_of(found)?;
    let stamp = (found.code.is_none() && found.graph.is_none()).then(|| Stamp::of(&found.file));
    let mut open = |found: &Found, settings: &ModelSettings| {
        open(found, name, settings, server, package, store)
    };
    let opened = match open(found, &settings) {
        // transformers is given only folders.
        opened if berth_checkpoint::gguf::is_gguf(&found.file) => opened,
        Err(error)
            if error.kind == Kind::Unimplemented
                && (settings.python.wants_pipeline || settings.text.task.is_some()) =>
        {
            tracing::info!(model = *name, reason = %error, "a transformers pipeline runs it");
            found.kind = ModelKind::Python;
            found.code = Some(Code::built_in(Dialect::Pipeline, &found.file, &found.file));
            settings = settings_of(found)?;
            let mut opened = open(found, &settings);
            if let Ok((.., Opened::Python(pool))) = &mut opened {
                pool.instead_of = Some(error.clone());
            }
            opened.map_err(|other| python::nor_transformers(error, &other))
        }
        Err(error) if error.kind == Kind::Unimplemented => Err(with_way_out(error, &found.file)),
        opened => opened,
    };
    let opened = stamp.iter().try_for_each(Stamp::check).and(opened);
    let opened = opened.and_then(|opened| hooks::settle(found, server).map(|()| opened));
    let (placement, demands, opened) = opened.map_err(|error| error.under(heading))?;
    // A workflow's models share its flags, so only its own file can be in vain.
    let model_file = found.file.join(MODEL_FILE);
    let unused = settings.layers.without_effect_on(found.kind);
    for origin in unused.filter(|origin| found.graph.is_none() || origin.is_in(&model_file)) {
        tracing::warn!(model = *name, "{origin} has no effect on this kind of model");
    }
    if let Some((_, origin)) = &settings.python.usual_workers
        && ![ModelKind::Python, ModelKind::Workflow].contains(&found.kind)
    {
        tracing::warn!(
            model = *name,
            "{origin} has no effect: one copy of the model serves every request, on --threads threads"
        );
    }
    Ok(Planned { wanted, settings, stamp, placement, opened, demands, leases: Vec::new() })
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
    let degree = match found.kind {
        ModelKind::Decoder => settings.tensor_parallel,
        _ => Degree::Exactly(1),
    };
    let mut placement = Placement::new(&settings.devices, degree, server).map_err(|error| {
        match settings.layers.effective(found.kind).find(|(name, ..)| *name == "devices") {
            Some((_, devices, origin)) => error.advise(format!("{origin} asks for {devices}")),
            None => error,
        }
    })?;
    let mut in_python = |code: &Code, opened: fn(Box<WorkerPoolSpec>) -> Opened| {
        let pool =
            WorkerPoolSpec::new(code, found, name, &placement, settings, server, package, store)?;
        Ok((placement.clone(), pool.demands(), opened(pool.into())))
    };
    if let Some(code) = &found.code {
        return in_python(code, Opened::Python);
    }
    if found.kind != ModelKind::Tensors {
        if settings.python.wants_pipeline {
            return Err(Error::new(Kind::Unimplemented, "--pipeline is set"));
        }
        let may_fall_back =
            server.names_python && settings.text.task.is_none() && is_causal(&found.file);
        let checkpoint = match Checkpoint::open(found, settings, placement.degree) {
            Err(error) if error.kind == Kind::Unimplemented && may_fall_back => {
                let planned = causal_lm::code(found, settings, &placement)
                    .and_then(|code| in_python(&code, Opened::CausalLm));
                let mut planned = planned.map_err(|other| {
                    python::nor_transformers(error.clone(), &other).with_kind(other.kind)
                })?;
                if let (.., Opened::CausalLm(pool)) = &mut planned {
                    pool.instead_of = Some(error);
                }
                return Ok(planned);
            }
            opened => opened?,
        };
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
                bail!("it was compiled for another kind of device than {placement}");
            }
            scripts::Source::Compiled(package)
        }
        Contents::Onnx => {
            if settings.devices.is_empty() && !placement.is_on_cpu() && !server.require_gpu {
                tracing::warn!(
                    model = name,
                    "it leaves the GPU idle, as ONNX models run on the CPU"
                );
                placement = Placement::new(&[DeviceId::Whole(Device::Cpu)], degree, server)?;
            }
            if !placement.is_on_cpu() {
                bail!("ONNX models run only on the CPU, and not on {placement}; set --devices=cpu");
            }
            scripts::Source::Onnx
        }
        Contents::Exported => {
            let folder = absolute(&found.file).with_file_name("");
            let code = Code::built_in(Dialect::Exported, &found.file, &folder);
            return in_python(&code, |pool| Opened::Tensors(scripts::Source::Exported(pool)));
        }
    };
    let demands = scripts::demands(name, found, settings, &placement);
    Ok((placement, demands, Opened::Tensors(source)))
}

fn cannot_serve(Wanted { found, name, origin }: &Wanted, settings: &Settings) -> String {
    let source = origin.url.as_ref().or(settings.model_dir.as_ref());
    let source = source.filter(|source| !found.file.starts_with(source));
    let source = source.map(|source| format!(", from {source}")).unwrap_or_default();
    format!("cannot serve model {name:?}: {}{source}", found.file.display())
}

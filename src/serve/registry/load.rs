//! From models that have been found to models that can answer.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use berth_codec::workflow::{Graph, Step};
use berth_config::Settings;
use berth_core::{
    bail,
    error::{Result, listed},
    kind::ModelKind,
    ports::Port,
};
use berth_runtime::{
    Context,
    health::Health,
    metrics::Metrics,
    python::Package,
    service::{Info, Services},
};
use berth_store::Store;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Model, causal_lm, checkpoints,
    found::Found,
    hooks::Launcher,
    memory::{Budget, Share},
    model::Workflow,
    placement::Lanes,
    plan::{Opened, Planned, Wanted, cannot_serve, plan},
    scripts,
    stamp::Stamp,
    waiting::{blocking, within},
    workflows,
};
use crate::pool::ModelTurns;

const LOADED_AT_ONCE: usize = 8;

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
        let version = found.version_text();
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
        let sample_folders = found.sample_folders();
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
            sample_folders,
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

//! Loads and warms the start-up models. The first failure ends it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, hash_map},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Model, Registry, discover::Found, generators, locate::locate, memory, scripts};
use crate::{
    checkpoint::Checkpoint,
    config::{Limit, Models, Settings},
    engine::{self, Lane},
    error::{Failure, listed},
    handler::Context,
    health::Health,
    metrics::Metrics,
    store::Store,
};

/// A model whose settings and device are known, and whose weights have not been read.
pub struct Planned {
    pub found: Found,
    pub context: Context,
    /// `None` for TorchScript.
    pub checkpoint: Option<Checkpoint>,
}

pub async fn load_all(
    settings: &Arc<Settings>,
    metrics: &Metrics,
    health: &Arc<Health>,
) -> Result<Registry, Failure> {
    let (mut store, for_thread) =
        (Store::new(settings.cache_dir.clone(), settings.cache_size), settings.clone());
    let fetching = blocking(move || locate(&for_thread, &mut store).map(|found| (found, store)));
    let (mut found, store) = within(&settings.load_timeout, "fetching the model", fetching).await?;
    found.sort_by_key(|model| model.version);
    let (names, default) = name_models(&found, settings)?;
    // With no model that could take them, the flags are an error on the first.
    let generates = |name: &String| {
        found.iter().zip(&names).any(|(model, own)| own == name && model.kind == Models::Text)
    };
    let takers: Vec<String> = match default.as_ref().filter(|name| generates(name)) {
        Some(name) => vec![name.clone()],
        None if names.iter().any(generates) => {
            names.iter().filter(|name| generates(name)).cloned().collect()
        }
        None => names.clone(),
    };

    let (mut lanes, mut planned) = (HashMap::new(), Vec::new());
    for (found, name) in found.into_iter().zip(names.clone()) {
        let own = settings.for_model(&found.folders, found.kind, takers.contains(&name))?;
        for origin in own.layers.without_effect_on(found.kind) {
            tracing::warn!(model = name, "{origin} has no effect on this kind of model");
        }
        let device = engine::choose_device(own.device, settings.require_gpu)?;
        let lane = match lanes.entry(device) {
            hash_map::Entry::Occupied(lane) => lane.into_mut(),
            hash_map::Entry::Vacant(place) => place.insert(
                Lane::spawn(device, settings.threads)
                    .map_err(|error| Failure::new(format!("cannot start a thread: {error}")))?,
            ),
        };
        let folder = (found.kind == Models::Text).then(|| found.file.clone());
        let checkpoint =
            blocking(move || folder.map(|folder| Checkpoint::open(&folder)).transpose()).await;
        let checkpoint =
            checkpoint.map_err(|failure| failure.under(cannot_serve(&name, &found, settings)))?;
        let version = found.version.map(|number| number.to_string());
        let metrics = Arc::new(metrics.for_model(&name, version.as_deref(), checkpoint.is_some()));
        let context = Context {
            name,
            settings: own,
            device,
            lane: lane.clone(),
            metrics,
            health: health.clone(),
        };
        planned.push(Planned { found, context, checkpoint });
    }

    let shares = memory::share_out(&planned, settings.memory_limit)?;
    let mut models: BTreeMap<String, Vec<Arc<Model>>> = BTreeMap::new();
    for (Planned { found, context, checkpoint }, share) in planned.into_iter().zip(shares) {
        let (started, device) = (Instant::now(), context.device);
        let (name, own, metrics) =
            (context.name.clone(), context.settings.clone(), context.metrics.clone());
        let loading = async {
            match checkpoint.zip(share) {
                Some((checkpoint, share)) => {
                    generators::load(&found, checkpoint, share, context, &store, &names).await
                }
                None => Ok((scripts::load(&found, context).await?, None)),
            }
        };
        let loaded = within(&own.load_timeout, "loading", loading).await;
        let (servable, adapters) =
            loaded.map_err(|failure| failure.under(cannot_serve(&name, &found, settings)))?;
        tracing::info!(model = name, version = found.version, %device, file = %found.file.display(), "loaded in {:.1?}", started.elapsed());
        let (Found { file, alias, kind, .. }, version) =
            (&found, found.version.map(|number| number.to_string()));
        let model = Model {
            name,
            version,
            alias: alias.clone(),
            kind: *kind,
            file: file.clone(),
            settings: own,
            metrics,
            servable,
            adapters,
        };
        models.entry(model.name.clone()).or_default().push(Arc::new(model));
    }
    Ok(Registry { models, default, _store: store })
}

fn cannot_serve(name: &str, model: &Found, settings: &Settings) -> String {
    let source = settings.model_dir.as_deref().filter(|source| !model.file.starts_with(source));
    let source = source.map(|source| format!(", from {source}")).unwrap_or_default();
    format!("cannot serve model {name:?}: {}{source}", model.file.display())
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| Failure::new("reading its files ended in a panic"))?
}

async fn within<T>(
    limit: &Limit<Duration>,
    what: &str,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::time::timeout(limit.value, work)
        .await
        .map_err(|_| Failure::new(format!("{what} took longer than {limit}")))?
}

/// Each model's name, and the name of the one that answers by default.
fn name_models(
    found: &[Found],
    settings: &Settings,
) -> Result<(Vec<String>, Option<String>), Failure> {
    let is_sole = found.iter().all(|model| model.name == found[0].name);
    let given = settings.model_name.as_ref();
    if !is_sole && let Some(given) = given {
        tracing::warn!(
            "the name {given} has no effect: several models are named after their folders"
        );
    }
    let name = |model: &Found| {
        given.filter(|_| is_sole).or(model.name.as_ref()).map_or("model".into(), String::clone)
    };
    let names: Vec<String> = found.iter().map(name).collect();
    let mut files = HashMap::new();
    for (model, name) in found.iter().zip(&names) {
        if let Some(other) = files.insert((name, model.version), &model.file) {
            return Err(Failure::new(format!("two models would be named {name:?}"))
                .line(other.display())
                .line(model.file.display()));
        }
    }
    let default = settings.default_model.clone().or_else(|| is_sole.then(|| names[0].clone()));
    match default {
        Some(default) if !names.contains(&default) => Err(Failure::new(format!(
            "--default-model is {default:?}, but the models are {}",
            listed(BTreeSet::from_iter(&names))
        ))),
        default => Ok((names, default)),
    }
}

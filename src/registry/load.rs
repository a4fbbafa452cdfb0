//! Loads and warms the start-up models. The first failure ends it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, hash_map},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Model, Registry, discover::Found, locate::locate};
use crate::{
    codec::{self, CsvHeader, Format, Hints},
    config::{Limit, ModelSettings, Settings},
    engine::{self, Lane},
    error::{Failure, listed},
    handler::{Context, TensorModel},
    health::Health,
    metrics::Metrics,
    servable::{Request, Servable},
    store::Store,
};

pub async fn load_all(
    settings: &Arc<Settings>,
    metrics: &Metrics,
    health: &Arc<Health>,
) -> Result<Registry, Failure> {
    let (mut store, for_thread) =
        (Store::new(settings.cache_dir.clone(), settings.cache_size), settings.clone());
    let fetching = tokio::task::spawn_blocking(move || {
        locate(&for_thread, &mut store).map(|found| (found, store))
    });
    let fetching =
        async { fetching.await.map_err(|_| Failure::new("fetching the model ended in a panic"))? };
    // The store keeps its files from eviction until they are loaded.
    let (mut found, _store) =
        within(&settings.load_timeout, "fetching the model", fetching).await?;
    found.sort_by_key(|model| model.version);
    let (names, default) = name_models(&found, settings)?;

    let mut lanes = HashMap::new();
    let mut contexts = Vec::new();
    for (model, name) in found.iter().zip(names) {
        let model_settings = settings.for_model(&model.settings_files)?;
        let device = engine::choose_device(model_settings.device, settings.require_gpu)?;
        let lane = match lanes.entry(device) {
            hash_map::Entry::Occupied(lane) => lane.into_mut(),
            hash_map::Entry::Vacant(place) => place.insert(
                Lane::spawn(device, settings.threads)
                    .map_err(|error| Failure::new(format!("cannot start a thread: {error}")))?,
            ),
        };
        let metrics = Arc::new(
            metrics.for_model(&name, model.version.map(|number| number.to_string()).as_deref()),
        );
        contexts.push(Context {
            name,
            settings: model_settings,
            device,
            lane: lane.clone(),
            metrics,
            health: health.clone(),
        });
    }

    let mut models: BTreeMap<String, Vec<Arc<Model>>> = BTreeMap::new();
    for (model, context) in found.iter().zip(contexts) {
        let (name, timeout) = (context.name.clone(), context.settings.load_timeout.clone());
        let loaded = within(&timeout, "loading", load(model, context)).await;
        let loaded = loaded.map_err(|failure| {
            let source =
                settings.model_dir.as_deref().filter(|source| !model.file.starts_with(source));
            let source = source.map(|source| format!(", from {source}")).unwrap_or_default();
            failure.under(format!("cannot serve model {name:?}: {}{source}", model.file.display()))
        })?;
        models.entry(name).or_default().push(Arc::new(loaded));
    }
    Ok(Registry { models, default })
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

async fn load(found: &Found, context: Context) -> Result<Model, Failure> {
    let started = Instant::now();
    let (name, settings, metrics, device) =
        (context.name.clone(), context.settings.clone(), context.metrics.clone(), context.device);
    let mut servable = TensorModel::load(found.file.clone(), context).await?;
    let sample =
        settings.sample.as_deref().map(|sample| read_sample(sample, found, &settings, &servable));
    servable.warm_up(sample.transpose()?).await?;
    tracing::info!(model = name, version = found.version, %device, file = %found.file.display(), "loaded in {:.1?}", started.elapsed());
    let version = found.version.map(|number| number.to_string());
    Ok(Model {
        name,
        version,
        file: found.file.clone(),
        settings,
        metrics,
        servable: Box::new(servable),
    })
}

/// `sample` is JSON, or the name of a file beside the model, beside its settings, or from here.
fn read_sample(
    sample: &str,
    found: &Found,
    settings: &ModelSettings,
    model: &TensorModel,
) -> Result<Request, Failure> {
    let (format, body) = if sample.starts_with(['[', '{']) {
        (Format::Json, sample.as_bytes().to_vec())
    } else {
        let mut beside = std::iter::once(&found.file)
            .chain(&found.settings_files)
            .map(|file| file.with_file_name("").join(sample));
        let path =
            beside.find(|path| path.exists()).unwrap_or_else(|| Path::new(sample).to_owned());
        let body = std::fs::read(&path)
            .map_err(|error| Failure::io(&path, error).under("cannot read its sample"))?;
        let format = path
            .extension()
            .and_then(|extension| Format::from_extension(&extension.to_string_lossy()));
        (format.unwrap_or(Format::Json), body)
    };
    let hints = Hints {
        datatype_of: &|name, position| model.datatype_of(name, position),
        csv_header: CsvHeader { names: settings.csv_header.as_deref(), is_present: false },
    };
    let decoded = codec::decode(format, &body.into(), hints);
    Ok(decoded
        .map_err(|error| Failure::new("its sample is not a valid request").line(error))?
        .request)
}

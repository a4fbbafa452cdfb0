//! Names and loads the start-up models. The first failure ends it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use berth_config::Settings;
use berth_core::{
    error::{Error, Result, listed},
    kind::ModelKind,
};
use berth_runtime::{health::Health, metrics::Metrics, python::Package};

use super::{
    Registry,
    found::Found,
    load::{Loader, Wanted},
    locate::{self, Origin},
    waiting::{blocking, within},
};

pub async fn load_all(
    settings: &Arc<Settings>,
    package: Package,
    metrics: &Metrics,
    health: &Arc<Health>,
) -> Result<Arc<Registry>> {
    let loader = Loader::new(settings.clone(), package, metrics.clone(), health.clone());
    if settings.multi_model {
        warn_of_start_up_settings(settings);
        return Ok(Registry::new(loader, Vec::new(), settings.default_model.clone()));
    }
    let (mut store, for_thread) = (loader.store.fork(), settings.clone());
    let fetching = blocking(move || {
        locate::wait_for_late_link(&for_thread);
        locate::locate(&for_thread, &mut store, None).map(|found| (found, store))
    });
    let (found, store) =
        within(&settings.usual.load_timeout, "fetching the model", fetching).await?;
    let (names, default) = name_models(&found, settings)?;
    // With no model that could take them, the flags are an error on the first.
    let can_take = |name: &String| {
        found.iter().zip(&names).any(|(model, own)| {
            own == name && [ModelKind::Decoder, ModelKind::Encoder].contains(&model.kind)
        })
    };
    let takers: Vec<String> = match default.as_ref().filter(|name| can_take(name)) {
        Some(name) => vec![name.clone()],
        None if names.iter().any(can_take) => {
            names.iter().filter(|name| can_take(name)).cloned().collect()
        }
        None => names.clone(),
    };
    let wanted = found.into_iter().zip(names.clone()).map(|(found, name)| {
        let origin = Origin::at_start(&found, settings, takers.contains(&name));
        Wanted { found, name, origin }
    });
    let models = loader.load(wanted.collect(), store, Vec::new(), None).await?;
    Ok(Registry::new(loader, models, default))
}

fn warn_of_start_up_settings(settings: &Settings) {
    let adapters = &settings.usual.adapters;
    let given = [
        (settings.platform.weights_source().is_some(), "HF_MODEL_ID or OPTION_MODEL_ID"),
        (adapters.source.is_some() || !adapters.named.is_empty(), "--adapter or --adapters"),
    ];
    for (_, setting) in given.into_iter().filter(|(is_given, _)| *is_given) {
        tracing::warn!(
            "{setting} has no effect on a multi-model server, whose models bring their own"
        );
    }
}

/// Each model's name, and the name of the one that answers by default.
fn name_models(found: &[Found], settings: &Settings) -> Result<(Vec<String>, Option<String>)> {
    let is_sole = found.iter().all(|model| model.name == found[0].name);
    let given = settings.model_name.as_ref();
    if !is_sole && let Some(given) = given {
        tracing::warn!(
            "the name {given} has no effect: several models are named after their folders"
        );
    }
    let name = |model: &Found| {
        let [fixed, labelled] = [true, false].map(|is_fixed| {
            model.label.as_ref().filter(|label| label.is_fixed == is_fixed).map(|label| &label.name)
        });
        let name = model
            .name
            .as_ref()
            .filter(|_| !is_sole)
            .or(fixed)
            .or(given.filter(|_| is_sole))
            .or(model.name.as_ref())
            .or(labelled);
        name.map_or("model".into(), String::clone)
    };
    let names: Vec<String> = found.iter().map(name).collect();
    let mut files = HashMap::new();
    for (model, name) in found.iter().zip(&names) {
        if let Some(other) = files.insert((name, &model.version), &model.file) {
            return Err(Error::bad_input(format!("two models would be named {name:?}"))
                .advise(other.display())
                .advise(model.file.display()));
        }
    }
    let candidates = found.iter().zip(&names).filter(|(model, _)| is_sole || model.graph.is_some());
    let candidates = BTreeSet::from_iter(candidates.map(|(_, name)| name));
    let only = candidates.first().filter(|_| candidates.len() == 1).map(|name| name.to_string());
    let default = settings.default_model.clone().or(only);
    match default {
        Some(default) if !names.contains(&default) => Err(Error::bad_input(format!(
            "--default-model is {default:?}, but the models are {}",
            listed(BTreeSet::from_iter(&names))
        ))),
        default => Ok((names, default)),
    }
}

//! Names and loads the start-up models. The first failure ends it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use berth_config::{Like, Settings, torchserve::ServerConfig};
use berth_core::{
    bad_input,
    error::{Error, Result, listed},
    kind::ModelKind,
};
use berth_runtime::{health::Health, metrics::Metrics, python::Package};
use berth_store::local_path;

use super::{
    Examiner, Registry,
    found::Found,
    load::Loader,
    locate::{self, Origin},
    plan::Wanted,
    waiting::within,
};

pub async fn load_all(
    settings: &Arc<Settings>,
    package: Package,
    metrics: &Metrics,
    health: &Arc<Health>,
    examiner: Examiner,
) -> Result<Arc<Registry>> {
    let loader = Arc::new(Loader::new(settings.clone(), package, metrics.clone(), health.clone()));
    if settings.multi_model {
        warn_of_start_up_settings(settings);
        return Ok(Registry::new(loader, examiner, Vec::new(), settings.default_model.clone()));
    }
    if let Some(names) = start_with(settings)? {
        let sole = names.first().filter(|_| names.len() == 1).cloned();
        let registry =
            Registry::new(loader, examiner, Vec::new(), settings.default_model.clone().or(sole));
        for name in &names {
            // An ensemble may have brought it.
            if !registry.has(name) {
                registry.load(name).await?;
            }
        }
        return Ok(registry);
    }
    let mut store = loader.store.fork();
    let for_thread = settings.clone();
    let fetching = store.off_thread(move |store| {
        locate::wait_for_late_link(&for_thread)?;
        match for_thread.more_sources.is_empty() {
            true => locate::locate(&for_thread, store, None, &|_| Ok(())),
            false => locate::locate_several(&for_thread, store),
        }
    });
    let found = within(&settings.usual.load_timeout, "fetching the model", fetching).await?;
    let (names, default) = name_models(&found, settings)?;
    let mut takers = Vec::new();
    for (model, name) in found.iter().zip(&names) {
        if matches!(model.kind, ModelKind::Decoder | ModelKind::Encoder) {
            takers.push(name.clone());
        }
    }
    if let Some(default) = default.as_ref().filter(|name| takers.contains(name)) {
        takers = vec![default.clone()];
    }
    let wanted = found.into_iter().zip(names).map(|(found, name)| {
        // With no model that could take them, the adapter flags are an error on the first.
        let takes_adapter_flags = takers.is_empty() || takers.contains(&name);
        let mut origin = Origin::at_start(&found, settings, takes_adapter_flags);
        origin.other_names = other_names(&found, &name, settings);
        if default.as_ref() == Some(&name) {
            origin.served_names.clone_from(&settings.served_names);
        }
        Wanted { found, name, origin }
    });
    let models = loader.load(wanted.collect(), store, Vec::new(), None).await?;
    let registry = Registry::new(loader, examiner, models.clone(), default);
    registry.examine(&models).await.map(|()| registry)
}

/// `None` for every model of the source.
fn start_with(settings: &Settings) -> Result<Option<Vec<String>>> {
    let launch = &settings.platform.torchserve;
    let store = settings.model_dir.as_deref().and_then(local_path).filter(|_| launch.names_store);
    let Some(store) = store else { return Ok(settings.start_with.clone()) };
    store.metadata().map_err(|error| Error::io(store, error))?;
    let lists_models =
        ServerConfig::read(store, launch)?.is_some_and(|config| config.lists_models());
    Ok((!lists_models).then(Vec::new))
}

/// Triton names a model after its folder, even a sole one.
fn triton_name<'a>(model: &'a Found, settings: &Settings) -> Option<&'a String> {
    let in_config =
        model.triton.as_ref().map(|config| &config.name).filter(|name| !name.is_empty());
    let is_tritons = model.triton.is_some() || settings.platform.like == Some(Like::Triton);
    model.steps.last().filter(|_| is_tritons).or(in_config)
}

/// The name that it would have without Triton's, or Triton's where another is set.
fn other_names(model: &Found, name: &str, settings: &Settings) -> Vec<String> {
    let Some(of_folder) = triton_name(model, settings) else { return Vec::new() };
    let in_config = model.triton.as_ref().map(|config| config.name.as_str());
    let usual = (model.name.is_none() && settings.model_name.is_none()).then_some("model");
    let names = [Some(of_folder.as_str()), in_config, usual].into_iter().flatten();
    names.filter(|other| !other.is_empty() && *other != name).map(String::from).collect()
}

fn warn_of_start_up_settings(settings: &Settings) {
    let given = [
        (settings.platform.weights_source().is_some(), "HF_MODEL_ID or OPTION_MODEL_ID"),
        (settings.usual.adapters.are_given(), "--adapter or --adapters"),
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
        let label = model.label.as_ref();
        let fixed = label.filter(|label| label.is_fixed).map(|label| &label.name);
        let found_as = model.name.as_ref();
        let name = if is_sole {
            fixed.or(given).or(found_as).or(triton_name(model, settings))
        } else {
            found_as
        };
        name.or(label.map(|label| &label.name)).map_or("model".into(), String::clone)
    };
    let names: Vec<String> = found.iter().map(name).collect();
    let mut files = HashMap::new();
    for (model, name) in found.iter().zip(&names) {
        if let Some(other) = files.insert((name, &model.version), &model.file) {
            return Err(bad_input!("two models would be named {name:?}")
                .advise(other.display())
                .advise(model.file.display()));
        }
    }
    let candidates = found.iter().zip(&names).filter(|(model, _)| is_sole || model.graph.is_some());
    let candidates = BTreeSet::from_iter(candidates.map(|(_, name)| name));
    let only = candidates.first().filter(|_| candidates.len() == 1).map(|name| name.to_string());
    let default = settings.default_model.clone().or(only);
    match default {
        Some(default) if !names.contains(&default) => Err(bad_input!(
            "--default-model is {default:?}, but the models are {}",
            listed(BTreeSet::from_iter(&names))
        )),
        default => Ok((names, default)),
    }
}

#[cfg(test)]
mod tests {
    use berth_store::Store;

    use super::*;

    /// What a folder with these empty files is served as, with a star on the default model.
    fn served(files: &str, flags: &str) -> Result<String> {
        let folder = tempfile::tempdir().unwrap();
        for path in files.split(' ').map(|file| folder.path().join(file)) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "").unwrap();
        }
        let line =
            format!("berth {} --threads=1 --shutdown-delay=1s {flags}", folder.path().display());
        let arguments = line.split_whitespace().map(String::from);
        let layers = berth_config::parse_arguments(arguments, &Default::default()).layers;
        let settings = Settings::read(layers, Default::default())?;
        let mut found =
            locate::locate(&settings, &mut Store::new(None, settings.cache_size), None, &|_| {
                Ok(())
            })?;
        found.sort_by_key(|model| model.version.clone());
        let (names, default) = name_models(&found, &settings)?;
        Ok(listed(found.iter().zip(&names).map(|(model, name)| {
            let star = if default.as_ref() == Some(name) { "*" } else { "" };
            let version = model.version.as_ref().map_or("", |version| &version.text);
            format!("{name}{star}{version}")
        })))
    }

    #[tokio::test]
    async fn folders_give_names_and_versions() {
        for (files, flags, expected) in [
            ("model.pt other.pt", "", "model*"),
            ("wrapper/net.pth", "--model-name=iris", "iris*"),
            ("10/model.pt 9/model.pt", "", "model*9, model*10"),
            ("a/x.pt b/1/x.pt code/x.pt .git/x.pt __MACOSX/x.pt", "", "a, b1"),
            ("a/x.pt b/x.pt", "--default-model=b", "a, b*"),
        ] {
            assert_eq!(served(files, flags).unwrap(), expected);
        }
        for (files, flags, part) in [
            ("a.pt b.pt", "", "any of these could be the model: a.pt, b.pt"),
            ("notes.txt", "", "there is no model in"),
            ("1/x.pt 01/x.pt", "", "two models would be named"),
            ("a/x.pt b/x.pt", "--default-model=c", "but the models are a, b"),
        ] {
            let error = served(files, flags).unwrap_err().to_string();
            assert!(error.contains(part), "{error}");
        }
    }
}

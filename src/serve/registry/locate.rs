//! Decides which source a model comes from.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use berth_config::{Given, Settings};
use berth_core::{
    bad_input, bail,
    error::{Error, Result, listed},
};
use berth_store::{Store, archive_stem, is_repository_name, local_path};

use super::{
    discover::{Guard, Search},
    files::TORCH_EXTENSIONS,
    folder::entries,
    found::Found,
};

const EXAMPLE: &[u8] = include_bytes!("../../../examples/iris/model.pt");

/// Where a model came from, so that it can be found again.
#[derive(Clone, Default)]
pub struct Origin {
    /// Its own source. Without one, it is from the server's.
    pub url: Option<String>,
    /// The subfolder or archive of the server's source that holds it.
    pub entry: Option<String>,
    /// Other models are in the same place.
    pub has_siblings: bool,
    pub takes_adapter_flags: bool,
    /// The sources that its files pointed to at the start.
    pub followed: Vec<String>,
    /// From the call that registered it.
    pub given: Vec<Given>,
    /// It is listed under these.
    pub served_names: Vec<String>,
    /// It also answers to these.
    pub other_names: Vec<String>,
}

impl Origin {
    pub fn at_start(found: &Found, settings: &Settings, takes_adapter_flags: bool) -> Self {
        let is_packed = settings.model_dir.as_deref().and_then(archive_stem).is_some();
        let entry = found
            .steps
            .first()
            .filter(|_| {
                !is_packed && settings.platform.weights_source().is_none() && found.source.is_none()
            })
            // An archive in a store may be named otherwise than its file.
            .filter(|&first| {
                found.label.is_none()
                    || found.name.is_none()
                    || (found.name.as_ref() == Some(first) && found.steps.len() != 1)
            })
            .cloned();
        let is_in_steps = found.name.as_ref().is_some_and(|name| found.steps.contains(name));
        let has_siblings = match found.source {
            Some(_) => is_in_steps,
            None => found.name.is_some() && found.name != entry && !found.steps.is_empty(),
        };
        Self {
            url: found.source.clone(),
            entry,
            has_siblings,
            takes_adapter_flags,
            followed: found.followed.clone(),
            ..Self::default()
        }
    }
}

/// MODEL, else the first default folder that is not empty.
pub fn server_source(settings: &Settings) -> Option<String> {
    settings.model_dir.clone().or_else(|| {
        let has_entries = |folder: &PathBuf| {
            entries(folder).map_or(folder.exists(), |entries| !entries.is_empty())
        };
        // Beside another model, it only says where the hooks are.
        let named = settings.platform.sagemaker_model_path.clone();
        let named = named.filter(|folder| berth_checkpoint::kind_in(folder).is_some());
        let folder =
            named.into_iter().chain(settings.platform.default_folders()).find(has_entries)?;
        Some(folder.display().to_string())
    })
}

/// The load's deadline ends the process if it never comes.
pub fn wait_for_late_link(settings: &Settings) -> Result<()> {
    let [_, usual] = settings.platform.default_folders();
    let path = settings.model_dir.as_deref().map_or(Some(usual.as_path()), local_path);
    let Some(path) = path.filter(|_| settings.platform.model_comes_late) else { return Ok(()) };
    for looks in 0_u64.. {
        match std::fs::read_dir(path) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(Error::io(path, error).advise(
                    "a modelcar can be read only by its own user and group; set KServe's uidModelcar, or runAsUser and runAsGroup for the whole pod",
                ));
            }
            _ if path.is_file() || entries(path).is_ok_and(|entries| !entries.is_empty()) => break,
            _ if looks == 0 => tracing::info!("waiting for {} to appear", path.display()),
            _ => std::thread::sleep(Duration::from_millis(100)),
        }
    }
    Ok(())
}

/// Fetches the server's source, or `only` one entry of it, and finds one or more models there.
pub fn locate(
    settings: &Settings,
    store: &mut Store,
    only: Option<&str>,
    guard: Guard<'_>,
) -> Result<Vec<Found>> {
    let platform = &settings.platform;
    let folder = server_source(settings);
    let Some(source) = folder.as_deref().or(platform.weights_source()) else {
        return example_or_failure(settings, store);
    };
    let weights = platform.weights_source().filter(|_| !settings.multi_model);
    let mut found = search(
        Search { platform, store, weights, only, guard, check: check_for(settings), root: None },
        folder.as_deref(),
        source,
    )?;
    if let ([sole], None) = (&mut found[..], only) {
        sole.alias.get_or_insert_with(|| source.trim_start_matches("hf://").to_owned());
    }
    Ok(found)
}

/// The models of all the server's sources. A sole one is named after its source.
pub fn locate_several(settings: &Settings, store: &mut Store) -> Result<Vec<Found>> {
    if let Some(weights) = settings.platform.weights_source() {
        bail!("several models are given, and so {weights} cannot be the model too");
    }
    let mut all = Vec::new();
    for source in settings.model_dir.iter().chain(&settings.more_sources) {
        for mut found in locate_at(source, settings, store, &|_| Ok(()))? {
            found.alias.get_or_insert_with(|| source.trim_start_matches("hf://").to_owned());
            let own_name = found.triton.as_ref().and(found.steps.last()).cloned();
            found.name = found.name.or(own_name).or_else(|| Some(name_of(source)));
            all.push(Found { source: Some(source.clone()), ..found });
        }
    }
    Ok(all)
}

/// Its last step that says something, without a revision or an extension.
fn name_of(source: &str) -> String {
    let source = source.strip_prefix("hf://").and_then(|id| id.split('@').next()).unwrap_or(source);
    let extensions = [".onnx", ".gguf", ".joblib", ".pkl", ".pickle", ".bst", ".ubj"];
    let extensions = [&TORCH_EXTENSIONS[..], &extensions].concat();
    let stems = source.rsplit('/').map(|step| {
        let of_file = extensions.iter().find_map(|extension| step.strip_suffix(extension));
        archive_stem(step).or(of_file).unwrap_or(step)
    });
    let mut names = stems.filter(|stem| !["", ".", "..", "model"].contains(stem));
    names.next().unwrap_or("model").replace(':', "-")
}

/// Fetches a source other than the server's, and finds the models there.
pub fn locate_at(
    url: &str,
    settings: &Settings,
    store: &mut Store,
    guard: Guard<'_>,
) -> Result<Vec<Found>> {
    let Settings { platform, .. } = settings;
    let check = check_for(settings);
    search(
        Search { platform, store, weights: None, only: None, guard, check, root: None },
        Some(url),
        url,
    )
}

fn check_for(settings: &Settings) -> Option<berth_store::Check> {
    (!settings.may_use_transformers()).then_some(super::causal_lm::check_config)
}

fn search(mut search: Search<'_>, folder: Option<&str>, source: &str) -> Result<Vec<Found>> {
    let found = search.run(folder).map_err(|error| {
        let error = error.under(format!("cannot load a model from {source}"));
        let may_be_on_hub = folder.is_some() && source.contains('/') && is_repository_name(source);
        if may_be_on_hub && !Path::new(source).exists() {
            return error.advise(format!("if it is on the Hugging Face Hub, write hf://{source}"));
        }
        error
    })?;
    if found.is_empty() {
        let place = search
            .only
            .map_or(source.to_owned(), |entry| format!("{}/{entry}", source.trim_end_matches('/')));
        return Err(bad_input!("there is no model in {place}").advise(
            "a model is a Hugging Face checkpoint, a folder with code/inference.py, a .mar, or a folder's model.pt or only .pt, .pth, .pt2, .onnx or .joblib",
        ));
    }
    Ok(found)
}

fn example_or_failure(settings: &Settings, store: &mut Store) -> Result<Vec<Found>> {
    let folders = settings.platform.default_folders();
    let mut error = bad_input!("there is no model to serve").advise(format!(
        "MODEL was not given, and these are missing or empty: {}",
        listed(folders.iter().map(|folder| folder.display()))
    ));
    if settings.example_if_empty {
        // A misconfigured endpoint must never answer.
        let folder = folders.iter().find(|folder| folder.symlink_metadata().is_ok());
        let folder = folder.map(|folder| format!("{} exists", folder.display()));
        let variable = settings.platform.evidence.as_ref().map(|name| format!("{name} is set"));
        let Some(reason) = folder.or(variable) else {
            tracing::warn!("no model was given, so the embedded example is served");
            let file = store.keep("model.pt", EXAMPLE)?.join("model.pt");
            return Ok(vec![Found { name: Some("example".into()), ..Found::of_file(file) }]);
        };
        error = error.advise(format!("the example is not served in its place, because {reason}"));
    }
    Err(error
        .advise("run `berth serve MODEL` with a folder, a model file, an archive, s3://bucket/key or hf://org/name"))
}

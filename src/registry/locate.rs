//! Decides which source the start-up models come from.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::discover::{self, Found, Search};
use crate::{
    config::{Platform, Settings},
    error::{Failure, listed},
    store::{Store, is_repository_name, local_path},
};

const EXAMPLE: &[u8] = include_bytes!("../../examples/iris/model.pt");

/// Fetches the source, and finds one or more models in it.
pub fn locate(settings: &Settings, store: &mut Store) -> Result<Vec<Found>, Failure> {
    let platform = &settings.platform;
    let default_folders = platform.default_folders();
    if platform.model_comes_late {
        let given = settings.model_dir.as_deref();
        given.map_or(Some(default_folders[1].as_path()), local_path).into_iter().for_each(wait_for);
    }
    let folder = settings.model_dir.clone().or_else(|| {
        let has_entries = |folder: &&PathBuf| {
            discover::entries(folder).map_or(folder.exists(), |entries| !entries.is_empty())
        };
        default_folders.iter().find(has_entries).map(|folder| folder.display().to_string())
    });
    let Some(source) = folder.as_deref().or(platform.weights_source()) else {
        return example_or_failure(settings, platform, store);
    };
    let found = Search { platform, store }.run(folder.as_deref()).map_err(|failure| {
        let failure = failure.under(format!("cannot load a model from {source}"));
        let may_be_on_hub = folder.is_some() && source.contains('/') && is_repository_name(source);
        match may_be_on_hub && !Path::new(source).exists() {
            true => failure.line(format!("if it is on the Hugging Face Hub, write hf://{source}")),
            false => failure,
        }
    });
    let mut found = found?;
    if found.is_empty() {
        return Err(Failure::new(format!("there is no model in {source}")).line(
            "a model is a Hugging Face checkpoint, or a TorchScript file: model.pt, or a folder's only .pt or .pth",
        ));
    }
    if let [sole] = &mut found[..] {
        sole.alias.get_or_insert_with(|| source.trim_start_matches("hf://").to_owned());
    }
    Ok(found)
}

/// The load's deadline ends the process if it never comes.
fn wait_for(path: &Path) {
    let is_there =
        || path.is_file() || discover::entries(path).is_ok_and(|entries| !entries.is_empty());
    if !is_there() {
        tracing::info!("waiting for {} to appear", path.display());
    }
    while !is_there() {
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn example_or_failure(
    settings: &Settings,
    platform: &Platform,
    store: &mut Store,
) -> Result<Vec<Found>, Failure> {
    let folders = platform.default_folders();
    let mut failure = Failure::new("there is no model to serve").line(format!(
        "MODEL was not given, and these are missing or empty: {}",
        listed(folders.iter().map(|folder| folder.display()))
    ));
    if settings.example_if_empty {
        // A misconfigured endpoint must never answer.
        let folder = folders.iter().find(|folder| folder.symlink_metadata().is_ok());
        let folder = folder.map(|folder| format!("{} exists", folder.display()));
        match folder
            .or_else(|| platform.evidence.as_ref().map(|variable| format!("{variable} is set")))
        {
            Some(reason) => {
                failure = failure
                    .line(format!("the example is not served in its place, because {reason}"))
            }
            None => {
                tracing::warn!("no model was given, so the embedded example is served");
                let file = store.keep("model.pt", EXAMPLE)?.join("model.pt");
                return Ok(vec![Found { name: Some("example".into()), ..Found::script(file) }]);
            }
        }
    }
    Err(failure
        .line("run `berth serve MODEL` with a folder, a model file, an archive, s3://bucket/key or hf://org/name"))
}

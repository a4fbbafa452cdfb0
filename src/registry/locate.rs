//! Decides which source the start-up models come from.

use std::path::{Path, PathBuf};

use super::discover::{self, Found, Search};
use crate::{
    config::{Platform, Settings},
    error::{Failure, listed},
    store::Store,
};

const EXAMPLE: &[u8] = include_bytes!("../../examples/iris/model.pt");

/// Fetches the source, and finds one or more models in it.
pub fn locate(settings: &Settings, store: &mut Store) -> Result<Vec<Found>, Failure> {
    let platform = &settings.platform;
    let default_folders = platform.default_folders();
    let folder = settings.model_dir.clone().or_else(|| {
        let has_entries = |folder: &&PathBuf| {
            discover::entries(folder).map_or(folder.exists(), |entries| !entries.is_empty())
        };
        default_folders.iter().find(has_entries).map(|folder| folder.display().to_string())
    });
    let mut search = Search::new(platform.program.as_deref());
    let source = match (platform.weights_source(), &folder) {
        (Some(weights), folder) => {
            if !weights.contains("://") && !Path::new(weights).exists() {
                return Err(Failure::new(format!(
                    "HF_MODEL_ID or OPTION_MODEL_ID is {weights:?}, which is not a path here"
                ))
                .line("models from the Hugging Face Hub are not supported; give a path or s3://"));
            }
            if let Some(folder) = folder {
                search.take_surroundings_from(folder, store)?;
            }
            weights
        }
        (None, Some(folder)) => folder,
        (None, None) => return example_or_failure(settings, platform, store),
    };
    let found = store.fetch(source).and_then(|path| search.run(&path, store));
    match found.map_err(|failure| failure.under(format!("cannot load a model from {source}")))? {
        found if found.is_empty() => Err(Failure::new(format!("there is no model in {source}"))
            .line("a model is a TorchScript file: model.pt, or a folder's only .pt or .pth")),
        found => Ok(found),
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
                return Ok(vec![Found {
                    name: Some("example".into()),
                    version: None,
                    file,
                    settings_files: Vec::new(),
                }]);
            }
        }
    }
    Err(failure
        .line("run `berth serve MODEL` with a folder, a model file, an archive or s3://bucket/key"))
}

//! Who may load what at run time.

use std::path::{Component, Path, PathBuf};

use super::Model;
use crate::{
    config::Settings,
    error::{Error, Kind, Result, quoted},
    store::local_path,
};

pub fn may_manage_adapters(settings: &Settings, model: &Model) -> Result<()> {
    if settings.enable_management || model.settings.adapters.platform_manages {
        return Ok(());
    }
    let message =
        "the routes that load and unload adapters are off; start berth with --enable-management";
    Err(Error::new(Kind::Forbidden, message))
}

/// Returns the source with its links resolved, so that they cannot be turned elsewhere later.
pub fn confine_adapter_source(source: &str, settings: &Settings, model: &Model) -> Result<String> {
    let adapters = &model.settings.adapters;
    let platform_folders = [settings.platform.base_folder(), "/mnt/models".into()]
        .map(|folder| folder.display().to_string());
    let start_up = settings
        .model_dir
        .iter()
        .chain(&adapters.source)
        .chain(adapters.named.iter().map(|(_, source)| source));
    let mut roots = start_up.chain(&settings.allowed_sources).chain(&platform_folders);
    let allowed = match local_path(source) {
        // The platform chooses the folder, and an adapter holds no code.
        Some(_) if adapters.platform_manages => Some(source.to_owned()),
        Some(path) => resolved(path)
            .filter(|path| {
                roots
                    .filter_map(|root| resolved(local_path(root)?))
                    .any(|root| path.starts_with(root))
            })
            .map(|path| path.display().to_string()),
        None => {
            let is_under = |root: &String| {
                let rest = source.strip_prefix(root.strip_suffix('/').unwrap_or(root));
                rest.is_some_and(|rest| {
                    rest.is_empty()
                        || rest.starts_with('/')
                        || (rest.starts_with('@') && root.starts_with("hf://"))
                })
            };
            (roots.any(is_under) && !source.split('/').any(|step| step == ".."))
                .then(|| source.to_owned())
        }
    };
    allowed.ok_or_else(|| {
        let message = format!(
            "{} is outside the sources that may be loaded; --allow-source adds one",
            quoted(source)
        );
        Error::new(Kind::Forbidden, message)
    })
}

/// A missing path resolves as far as it exists, so that a refusal never tells whether it does.
fn resolved(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let (existing, rest) = path
        .ancestors()
        .find_map(|start| Some((start.canonicalize().ok()?, path.strip_prefix(start).ok()?)))?;
    rest.components().try_fold(existing, |path, step| {
        matches!(step, Component::Normal(_)).then(|| path.join(step))
    })
}

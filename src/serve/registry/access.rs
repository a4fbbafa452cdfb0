//! Who may load what at run time.

use std::path::{Component, Path, PathBuf};

use berth_config::Settings;
use berth_core::error::{Error, Kind, Result, quoted};
use berth_store::{archive_names, local_path};

use super::{Model, locate::server_source};

pub fn may_manage_models(settings: &Settings) -> Result<()> {
    check_switch(settings.enable_management || settings.multi_model, "models")
}

pub fn may_manage_adapters(settings: &Settings, model: &Model) -> Result<()> {
    check_switch(settings.enable_management || model.settings.adapters.platform_manages, "adapters")
}

fn check_switch(is_on: bool, things: &str) -> Result<()> {
    let message = format!(
        "the routes that load and unload {things} are off; start berth with --enable-management"
    );
    is_on.then_some(()).ok_or(Error::new(Kind::Forbidden, message))
}

pub fn confine_model_source(source: &str, settings: &Settings) -> Result<String> {
    confine(source, settings, std::iter::empty())
}

/// An entry that has appeared in the server's source since the start may be a link out of it.
pub(super) fn confine_entry(name: &str, settings: &Settings) -> Result<()> {
    let Some(source) = server_source(settings) else { return Ok(()) };
    let confine = |entry| confine_model_source(&format!("{source}/{entry}"), settings).map(drop);
    archive_names(name).chain([name.to_owned()]).try_for_each(confine)
}

pub fn confine_adapter_source(source: &str, settings: &Settings, model: &Model) -> Result<String> {
    let adapters = &model.settings.adapters;
    // The platform chooses the folder, and an adapter holds no code.
    if adapters.platform_manages && local_path(source).is_some() {
        return Ok(source.to_owned());
    }
    confine(
        source,
        settings,
        adapters.source.iter().chain(adapters.named.iter().map(|(_, source)| source)),
    )
}

/// Returns the source with its links resolved, so that they cannot be turned elsewhere later.
fn confine<'a>(
    source: &str,
    settings: &'a Settings,
    more: impl Iterator<Item = &'a String>,
) -> Result<String> {
    let platform_folders = [settings.platform.base_folder(), "/mnt/models".into()]
        .map(|folder| folder.display().to_string());
    let given: Vec<_> = more.chain(&settings.model_dir).chain(&settings.allowed_sources).collect();
    let mut roots = given.into_iter().chain(&platform_folders);
    let allowed = match local_path(source) {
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

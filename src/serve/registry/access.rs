//! Who may load what at run time.

use berth_config::{ModelSettings, Settings};
use berth_core::error::{Error, Kind, Result};
use berth_store::{archive_names, local_path};

use super::{
    Model,
    locate::{Origin, server_source},
    sources::confine,
};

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

/// A bare name stands for a file in the server's source.
pub fn in_store(url: &str, settings: &Settings) -> String {
    let is_whole = url.contains("://") || url.starts_with('/');
    let source = server_source(settings).filter(|_| !is_whole);
    source.map_or(url.to_owned(), |source| format!("{}/{url}", source.trim_end_matches('/')))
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

/// For the weights that a model's own files name, or an adapter's base. A platform's models, and
/// those of the server's own source, are trusted until `--allow-source` draws a line.
pub(super) fn confine_pointer(source: &str, origin: &Origin, settings: &Settings) -> Result<()> {
    let is_from_caller = origin.url.is_some() && !settings.multi_model;
    if settings.allowed_sources.is_empty() && !is_from_caller {
        return Ok(());
    }
    confine(source, settings, origin.followed.iter()).map(drop)
}

pub fn confine_adapter_source(
    source: &str,
    settings: &Settings,
    model: &ModelSettings,
) -> Result<String> {
    let adapters = &model.adapters;
    // The platform chooses the folder. Any code in it is checked when it loads.
    if adapters.platform_manages && local_path(source).is_some() {
        return Ok(source.to_owned());
    }
    let named = adapters.named.iter().map(|(_, source)| source);
    confine(source, settings, adapters.source.iter().chain(named))
}

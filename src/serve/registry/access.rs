//! Who may load what at run time.

use berth_config::{ModelSettings, Settings};
use berth_core::error::{Error, Kind, Result, quoted};
use berth_store::{archive_names, local_path};

use super::{
    Model,
    folder::resolved,
    locate::{Origin, server_source},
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
    // The platform chooses the folder, and an adapter holds no code.
    if adapters.platform_manages && local_path(source).is_some() {
        return Ok(source.to_owned());
    }
    let named = adapters.named.iter().map(|(_, source)| source);
    confine(source, settings, adapters.source.iter().chain(named))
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
    if let Some(path) = local_path(source) {
        let mut roots = roots.filter_map(|root| resolved(local_path(root)?));
        if let Some(path) = resolved(path).filter(|path| roots.any(|root| path.starts_with(root))) {
            return Ok(path.display().to_string());
        }
    } else if roots.any(|root| is_under(source, root)) {
        return Ok(source.to_owned());
    }
    let source = quoted(source);
    let message =
        format!("{source} is outside the sources that may be loaded; --allow-source adds one");
    Err(Error::new(Kind::Forbidden, message))
}

fn is_under(url: &str, root: &str) -> bool {
    let Some(rest) = url.strip_prefix(root.strip_suffix('/').unwrap_or(root)) else { return false };
    let is_revision = rest.starts_with(['@', ':']) && root.starts_with("hf://");
    (rest.is_empty() || rest.starts_with('/') || is_revision)
        && !url.split('/').any(|step| step == "..")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_must_be_under_an_allowed_one() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().display();
        std::fs::create_dir(format!("{root}/models")).unwrap();
        std::os::unix::fs::symlink(&folder, format!("{root}/models/link")).unwrap();
        let allowed = "--allow-source=s3://bucket/models --allow-source=hf://org/name";
        let line = format!("berth {root}/models {allowed} --threads=1 --shutdown-delay=1s");
        let (_, layers) = berth_config::parse_arguments(line.split(' ').map(String::from));
        let settings = Settings::read(layers, Default::default()).unwrap();
        for (start, inside, outside) in [
            (&*format!("{root}/models"), "/not/yet", &["2", "/../a", "/a/../../b", "/link/a"][..]),
            ("s3://bucket/models", "/a", &["2", "/../a", "@v2"][..]),
            ("hf://org/name", "@v2", &["2"][..]),
        ] {
            let confine = |end: &str| confine_model_source(&format!("{start}{end}"), &settings);
            confine(inside).unwrap();
            for &end in outside {
                assert_eq!(confine(end).unwrap_err().kind, Kind::Forbidden, "{start}{end}");
            }
        }
    }
}

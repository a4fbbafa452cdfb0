//! The entries of a folder, and which of them may be models.

use std::{
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use berth_core::error::{Error, Result};
use berth_store::{archive_stem, is_entry_name};

const LITTER: [&str; 6] =
    ["__MACOSX", "__pycache__", "lost+found", "pax_global_header", "Thumbs.db", "desktop.ini"];
pub const NOT_MODELS: [&str; 2] = ["code", "adapters"];

/// The names in a folder, sorted, without hidden entries and litter.
pub fn entries(folder: &Path) -> Result<Vec<String>> {
    let names = std::fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    });
    let mut names: Vec<String> = names.map_err(|error| Error::io(folder, error))?;
    names.retain(|name| !name.starts_with('.') && !LITTER.contains(&name.as_str()));
    names.sort();
    Ok(names)
}

/// Whether a subfolder of this name is searched as a model of its own.
pub fn may_name_a_model(name: &str) -> bool {
    is_entry_name(name)
        && !LITTER.contains(&name)
        && !NOT_MODELS.contains(&name)
        && name.parse::<u64>().is_err()
}

pub fn is_archive(path: &Path) -> bool {
    !path.is_dir() && archive_stem(&path.to_string_lossy()).is_some()
}

/// By identity, since `realpath` cannot follow a link into another process's root, as KServe makes.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|about| (about.dev(), about.ino()));
    identity(first).is_some_and(|first| Some(first) == identity(second))
}

/// A missing path resolves as far as it exists, so that a refusal never tells whether it does.
pub fn resolved(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let (existing, rest) = path
        .ancestors()
        .find_map(|start| Some((start.canonicalize().ok()?, path.strip_prefix(start).ok()?)))?;
    rest.components().try_fold(existing, |path, step| {
        matches!(step, Component::Normal(_)).then(|| path.join(step))
    })
}

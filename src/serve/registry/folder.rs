//! The entries of a folder, and which of them may be models.

use std::path::Path;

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

//! What huggingface_hub reads from its variables and its own folder.

use std::path::{Path, PathBuf};

use berth_core::path::confined;

use crate::source::variable;

fn is_on(name: &str) -> bool {
    let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
    variable(name).is_some_and(is_true)
}

fn path_in(name: &str) -> Option<PathBuf> {
    let path = variable(name)?;
    let below_home = path.strip_prefix("~/").zip(variable("HOME"));
    Some(below_home.map_or(PathBuf::from(&path), |(rest, home)| Path::new(&home).join(rest)))
}

fn home() -> Option<PathBuf> {
    let cache = || path_in("XDG_CACHE_HOME").or_else(|| Some(path_in("HOME")?.join(".cache")));
    path_in("HF_HOME").or_else(|| Some(cache()?.join("huggingface")))
}

pub fn is_offline() -> bool {
    is_on(if variable("HF_HUB_OFFLINE").is_some() {
        "HF_HUB_OFFLINE"
    } else {
        "TRANSFORMERS_OFFLINE"
    })
}

pub fn token() -> Option<String> {
    let file = path_in("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let given =
        ["HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().filter_map(variable);
    let tokens = given.chain(file.and_then(|file| std::fs::read_to_string(file).ok()));
    let token = tokens.map(|token| token.trim().to_owned()).find(|token| !token.is_empty());
    token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

/// A revision's folder in huggingface_hub's own cache, which may hold only some of its files.
pub fn snapshot(repository: &str, revision: &str) -> Option<PathBuf> {
    let hub = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
    let hub = hub.or_else(|| Some(home()?.join("hub")))?;
    let folder = hub.join(format!("models--{}", repository.replace('/', "--")));
    let revision = confined(Path::new(revision))?;
    let commit = std::fs::read_to_string(folder.join("refs").join(&revision));
    let commit = commit.map_or(revision, |commit| commit.trim().into());
    Some(folder.join("snapshots").join(commit)).filter(|snapshot| snapshot.is_dir())
}

//! Finds the models, and their versions, in a folder.

use std::path::{Path, PathBuf};

use super::unsupported;
use crate::{
    config::MODEL_FILE,
    error::{Failure, listed},
    store::{Store, archive_stem},
};

const WEIGHTS_EXTENSIONS: [&str; 4] = [".pt", ".pth", ".ts", ".torchscript"];
const LITTER: [&str; 6] =
    ["__MACOSX", "__pycache__", "lost+found", "pax_global_header", "Thumbs.db", "desktop.ini"];
const NOT_MODELS: [&str; 2] = ["code", "adapters"];

/// Enough for an archive of a whole path. It also ends loops of links and of archives.
const MAX_DEPTH: usize = 8;

pub struct Found {
    /// `None` for a sole model.
    pub name: Option<String>,
    pub version: Option<u64>,
    pub file: PathBuf,
    /// Its `berth.toml` files, nearest first.
    pub settings_files: Vec<PathBuf>,
}

pub struct Search<'a> {
    /// The handler script that the platform names.
    program: Option<&'a str>,
    /// The `berth.toml` of each folder around the one in hand, outermost first.
    settings_files: Vec<PathBuf>,
    /// From the folder that the platform mounts, when the weights are elsewhere.
    overriding_file: Option<PathBuf>,
}

/// The names in a folder, sorted, without hidden entries and litter.
pub fn entries(folder: &Path) -> Result<Vec<String>, Failure> {
    let names = std::fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    });
    let mut names: Vec<String> = names.map_err(|error| Failure::io(folder, error))?;
    names.retain(|name| !name.starts_with('.') && !LITTER.contains(&name.as_str()));
    names.sort();
    Ok(names)
}

impl<'a> Search<'a> {
    pub fn new(program: Option<&'a str>) -> Self {
        Self { program, settings_files: Vec::new(), overriding_file: None }
    }

    /// Applies the scripts and settings of `source`, and not its weights.
    pub fn take_surroundings_from(
        &mut self,
        source: &str,
        store: &mut Store,
    ) -> Result<(), Failure> {
        let mut folder = store.fetch(source)?;
        if is_archive(&folder) {
            folder = store.unpack(&folder)?;
        }
        unsupported::refuse_code(&folder, self.program)?;
        self.overriding_file = Some(folder.join(MODEL_FILE)).filter(|file| file.exists());
        tracing::info!(
            "the weights come from OPTION_MODEL_ID or HF_MODEL_ID, and not from {source}"
        );
        Ok(())
    }

    pub fn run(&mut self, path: &Path, store: &mut Store) -> Result<Vec<Found>, Failure> {
        let found = if path.is_dir() || is_archive(path) {
            self.search(path, store, 0)?
        } else {
            let beside = [MODEL_FILE, "inference.py", "code"];
            for name in beside.into_iter().filter(|name| path.with_file_name(name).exists()) {
                tracing::warn!(
                    "the {name} beside {} applies only when its folder is served",
                    path.display()
                );
            }
            vec![self.found(path.to_owned())]
        };
        unsupported::report_missing_program(self.program)?;
        Ok(found)
    }

    fn found(&self, file: PathBuf) -> Found {
        let settings_files =
            self.overriding_file.iter().chain(self.settings_files.iter().rev()).cloned().collect();
        Found { name: None, version: None, file, settings_files }
    }

    fn search(
        &mut self,
        path: &Path,
        store: &mut Store,
        depth: usize,
    ) -> Result<Vec<Found>, Failure> {
        if depth > MAX_DEPTH {
            return Ok(Vec::new());
        }
        let folder = if path.is_dir() { path.to_owned() } else { store.unpack(path)? };
        let names = entries(&folder)?;
        unsupported::refuse_code(&folder, self.program)?;
        let outer_files = self.settings_files.len();
        self.settings_files
            .extend(names.iter().any(|name| name == MODEL_FILE).then(|| folder.join(MODEL_FILE)));

        let (subfolders, files): (Vec<&str>, Vec<&str>) = names
            .iter()
            .map(String::as_str)
            .filter(|name| !NOT_MODELS.contains(name))
            .partition(|name| folder.join(name).is_dir());
        let mut found =
            Vec::from_iter(choose_weights(&folder, &files)?.map(|file| self.found(file)));
        if found.is_empty() {
            unsupported::refuse_other_weights(&folder, &files)?;
            found = self.search_each(
                &folder,
                subfolders.into_iter().map(|name| (name, name)),
                store,
                depth,
            )?;
        }
        if found.is_empty() {
            let archives = files.into_iter().filter_map(|name| Some((name, archive_stem(name)?)));
            found = self.search_each(&folder, archives, store, depth)?;
        }
        self.settings_files.truncate(outer_files);
        Ok(found)
    }

    /// `children` are entries of `folder`, each with the name that it gives its model.
    fn search_each<'n>(
        &mut self,
        folder: &Path,
        children: impl Iterator<Item = (&'n str, &'n str)>,
        store: &mut Store,
        depth: usize,
    ) -> Result<Vec<Found>, Failure> {
        let (mut groups, mut without_model) = (Vec::new(), Vec::new());
        for (entry, name) in children {
            match self.search(&folder.join(entry), store, depth + 1)? {
                found if found.is_empty() => without_model.push(entry),
                found => groups.push((name, found)),
            }
        }
        if !groups.is_empty() && !without_model.is_empty() {
            tracing::warn!(
                "these hold no model, and are left out of {}: {}",
                folder.display(),
                listed(without_model)
            );
        }
        let are_several = groups.len() > 1;
        let mut all = Vec::new();
        for (name, group) in groups {
            let version = name.parse().ok();
            for mut found in group {
                if version.is_some() && found.version.is_none() {
                    found.version = version;
                } else if are_several {
                    found.name.get_or_insert_with(|| name.to_owned());
                }
                all.push(found);
            }
        }
        Ok(all)
    }
}

fn is_archive(path: &Path) -> bool {
    !path.is_dir() && archive_stem(&path.to_string_lossy()).is_some()
}

fn choose_weights(folder: &Path, files: &[&str]) -> Result<Option<PathBuf>, Failure> {
    let is_weights = |name: &&str| {
        WEIGHTS_EXTENSIONS.iter().any(|extension| name.to_lowercase().ends_with(extension))
    };
    match &files.iter().copied().filter(is_weights).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [only] => Ok(Some(folder.join(only))),
        several if several.contains(&"model.pt") => Ok(Some(folder.join("model.pt"))),
        several => Err(Failure::io(
            folder,
            format_args!("any of these could be the model: {}", listed(several)),
        )
        .line("name one model.pt, or give each its own subfolder")),
    }
}

//! Folders, files, archives, S3 and the Hub become local paths. Sources are never written to.
//!
//! Everything here blocks, so it runs on a thread of its own.

mod archive;
mod cache;
mod cancel;
mod destination;
mod files;
mod http;
mod hub;
mod input;
mod link;
mod output;
mod s3;
mod source;

use std::{
    io::ErrorKind::{NotADirectory, NotFound},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub use archive::{archive_names, archive_stem};
use berth_core::{
    bad_input,
    error::{Error, Result},
    units::Size,
};
use cache::{Cache, Entry};
use cancel::Cancel;
pub use http::Agents;
pub use hub::{Check, is_model_name, is_repository_name};
pub use input::Input;
pub use link::plain_link;
pub use output::Output;
use source::Source;
pub use source::{Listed, local_path};

pub const MAX_NAME_LENGTH: usize = 255;

/// What it returns stays in place for as long as it lives.
pub struct Store {
    cache: Cache,
    buckets: s3::Buckets,
    in_use: Vec<Entry>,
}

/// A name from a request is one entry's, and never a path.
pub fn is_entry_name(name: &str) -> bool {
    let is_odd = |character: char| character.is_control() || "/\\".contains(character);
    (1..=MAX_NAME_LENGTH).contains(&name.len()) && !name.starts_with('.') && !name.contains(is_odd)
}

impl Store {
    pub fn new(cache_dir: Option<PathBuf>, cache_size: Size) -> Self {
        let cache = Cache { folder: cache_dir, limit: cache_size, cancel: Cancel::default() };
        Self { cache, buckets: s3::Buckets::new(), in_use: Vec::new() }
    }

    /// The same cache and connections, holding nothing in place.
    pub fn fork(&self) -> Self {
        self.fork_with(Cancel::default())
    }

    fn fork_with(&self, cancel: Cancel) -> Self {
        let buckets = self.buckets.fork(cancel.clone());
        Self { cache: Cache { cancel, ..self.cache.clone() }, buckets, in_use: Vec::new() }
    }

    /// Runs `work` on a thread of its own. Dropping the future stops its downloads.
    pub async fn off_thread<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cancel = Cancel::default();
        let _guard = cancel.0.clone().drop_guard();
        let mut store = self.fork_with(cancel);
        let task = tokio::task::spawn_blocking(move || (work(&mut store), store.in_use));
        let panicked = |_| Error::internal("reading its files ended in a panic");
        let (outcome, in_use) = task.await.map_err(panicked)?;
        self.in_use.extend(in_use);
        outcome
    }

    /// The local file or folder that `source` stands for. With `only`, other entries of an S3 prefix
    /// stay where they are.
    pub fn fetch(&mut self, source: &str, only: Option<&[&str]>) -> Result<PathBuf> {
        self.fetch_checked(source, only, None)
    }

    /// The same. A plain checkpoint on the Hub must pass `check` before its weights are downloaded.
    pub fn fetch_checked(
        &mut self,
        source: &str,
        only: Option<&[&str]>,
        check: Option<Check>,
    ) -> Result<PathBuf> {
        let (path, entry) = match Source::parse(source)? {
            Source::Local(path) => {
                path.metadata().map_err(|error| Error::io(path, error))?;
                (path.to_owned(), None)
            }
            Source::S3(location) => {
                let (path, entry) = self.buckets.fetch(location, only, &self.cache)?;
                (path, Some(entry))
            }
            Source::Hub(location) => hub::fetch(location, check, &self.cache)?,
        };
        self.in_use.extend(entry);
        Ok(path)
    }

    /// Text that changes whenever the source's archive, or any of these `files` in it, does.
    /// `None` only when the source is known to lack the first of them.
    pub fn stamp(&self, source: &str, files: &[&str]) -> Result<Option<String>> {
        let stamp = match Source::parse(source)? {
            Source::Hub(_) => source.to_owned(),
            Source::S3(location) => self.buckets.stamp(location, files)?,
            Source::Local(path) if archive_stem(source).is_some() && !path.is_dir() => {
                local_stamp([path.to_owned()])?
            }
            Source::Local(path) => local_stamp(files.iter().map(|name| path.join(name)))?,
        };
        Ok((!stamp.is_empty()).then_some(stamp))
    }

    /// The names in a folder or under a prefix. Those of folders end in a slash.
    pub fn children(&self, source: &str) -> Result<Vec<String>> {
        match Source::parse(source)? {
            Source::S3(location) => self.buckets.children(location),
            Source::Hub(_) => Err(bad_input!("the Hub cannot be listed; give a folder or s3://")),
            Source::Local(path) => {
                let entries = std::fs::read_dir(path).map_err(|error| Error::io(path, error))?;
                let name = |entry: std::fs::DirEntry| {
                    let slash = if entry.path().is_dir() { "/" } else { "" };
                    Some(entry.file_name().into_string().ok()? + slash)
                };
                Ok(entries.flatten().filter_map(name).collect())
            }
        }
    }

    /// The folder that holds an archive's contents.
    pub fn unpack(&mut self, file: &Path) -> Result<PathBuf> {
        let identity = identity(file).map_err(|error| Error::io(file, error))?;
        let entry = self.cache.get_or_fill(&format!("archive {identity}"), |staging| {
            archive::unpack(file, &file.display().to_string(), staging)
        })?;
        Ok(self.hold(entry))
    }

    /// A folder that holds `contents` under `name`.
    pub fn keep(&mut self, name: &str, contents: &[u8]) -> Result<PathBuf> {
        let identity = format!("embedded {name} {}", crc32fast::hash(contents));
        let entry = self.cache.get_or_fill(&identity, |staging| {
            staging.reserve(contents.len() as u64)?;
            let path = staging.files().join(name);
            std::fs::write(&path, contents).map_err(|error| Error::io(&path, error))
        })?;
        Ok(self.hold(entry))
    }

    /// A folder that `fill` has filled, now or for an earlier call with the same `identity`.
    pub fn made(
        &mut self,
        identity: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = self.cache.get_or_fill(identity, |staging| fill(&staging.files()))?;
        Ok(self.hold(entry))
    }

    fn hold(&mut self, entry: Entry) -> PathBuf {
        let files = entry.files();
        self.in_use.push(entry);
        files
    }
}

fn identity(file: &Path) -> std::io::Result<String> {
    let about = file.metadata()?;
    // The change time moves on any write, even one that restores the modification time.
    let marks = (about.dev(), about.ino(), about.len(), about.ctime(), about.ctime_nsec());
    Ok(format!("{} {marks:?}", file.display()))
}

/// Empty if the first of `paths` is missing.
fn local_stamp(paths: impl IntoIterator<Item = PathBuf>) -> Result<String> {
    let mut stamp = String::new();
    for path in paths {
        match identity(&path) {
            Ok(identity) => stamp += &identity,
            Err(error) if !matches!(error.kind(), NotFound | NotADirectory) => {
                return Err(Error::io(&path, error));
            }
            Err(_) if stamp.is_empty() => break,
            Err(_) => {}
        }
    }
    Ok(stamp)
}

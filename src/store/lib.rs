//! Folders, files, archives, S3 and the Hub become local paths. Sources are never written to.
//!
//! Everything here blocks, so it runs on a thread of its own.

mod archive;
mod cache;
mod files;
mod hub;
mod s3;

use std::{
    io::ErrorKind::{NotADirectory, NotFound},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub use archive::{archive_names, archive_stem};
use berth_core::{
    error::{Error, Result},
    units::Size,
};
use cache::{Cache, Entry};
pub use files::{Listed, Output};
pub use hub::is_repository_name;

pub const MAX_NAME_LENGTH: usize = 255;

/// What it returns stays in place for as long as it lives.
pub struct Store {
    cache: Cache,
    buckets: s3::Buckets,
    in_use: Vec<Entry>,
    runtime: tokio::runtime::Handle,
}

enum Source<'a> {
    Local(&'a Path),
    S3(&'a str),
    Hub(&'a str),
}

impl<'a> Source<'a> {
    fn parse(source: &'a str) -> Result<Self> {
        match source.split_once("://") {
            None => Ok(Self::Local(Path::new(source))),
            Some(("file", path)) => Ok(Self::Local(Path::new(path))),
            Some(("s3", location)) => Ok(Self::S3(location)),
            Some(("hf", location)) => Ok(Self::Hub(location)),
            Some((scheme, _)) => {
                Err(Error::bad_input(format!("{scheme}:// sources are not supported"))
                    .advise("give a local path, s3:// or hf://"))
            }
        }
    }
}

/// A name from a request is one entry's, and never a path.
pub fn is_entry_name(name: &str) -> bool {
    let is_odd = |character: char| character.is_control() || "/\\".contains(character);
    (1..=MAX_NAME_LENGTH).contains(&name.len()) && !name.starts_with('.') && !name.contains(is_odd)
}

/// `None` for a source that is elsewhere.
pub fn local_path(source: &str) -> Option<&Path> {
    if let Ok(Source::Local(path)) = Source::parse(source) { Some(path) } else { None }
}

impl Store {
    pub fn new(cache_dir: Option<PathBuf>, cache_size: Size) -> Self {
        Self {
            cache: Cache::new(cache_dir, cache_size),
            buckets: s3::Buckets::default(),
            in_use: Vec::new(),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    /// The same cache and connections, holding nothing in place.
    pub fn fork(&self) -> Self {
        let (cache, buckets) = (self.cache.clone(), self.buckets.clone());
        Self { cache, buckets, in_use: Vec::new(), runtime: self.runtime.clone() }
    }

    /// The local file or folder that `source` stands for. With `only`, other entries of an S3 prefix
    /// stay where they are.
    pub fn fetch(&mut self, source: &str, only: Option<&[&str]>) -> Result<PathBuf> {
        let (path, entry) = match Source::parse(source)? {
            Source::Local(path) => {
                path.metadata().map_err(|error| Error::io(path, error))?;
                (path.to_owned(), None)
            }
            Source::S3(location) => {
                let (entry, path) =
                    self.runtime.block_on(self.buckets.fetch(location, only, &self.cache))?;
                (path, Some(entry))
            }
            Source::Hub(location) => hub::fetch(location, &self.cache)?,
        };
        self.in_use.extend(entry);
        Ok(path)
    }

    /// Text that changes whenever the source's archive, or any of these `files` in it, does.
    /// `None` only when the source is known to lack the first of them.
    pub fn stamp(&self, source: &str, files: &[&str]) -> Result<Option<String>> {
        let stamps: Vec<String> = match Source::parse(source)? {
            Source::Hub(_) => vec![source.to_owned()],
            Source::S3(location) => self.runtime.block_on(self.buckets.stamps(location, files))?,
            Source::Local(path) => {
                let is_archive = archive_stem(source).is_some() && !path.is_dir();
                let paths = if is_archive {
                    vec![path.to_owned()]
                } else {
                    files.iter().map(|name| path.join(name)).collect()
                };
                let stamp = |path: PathBuf| match identity(&path) {
                    Ok(identity) => Some(Ok(identity)),
                    Err(error) if matches!(error.kind(), NotFound | NotADirectory) => None,
                    Err(error) => Some(Err(Error::io(&path, error))),
                };
                let mut stamps = paths.into_iter().map(stamp).peekable();
                if stamps.peek().is_some_and(Option::is_none) {
                    return Ok(None);
                }
                stamps.flatten().collect::<Result<_, _>>()?
            }
        };
        Ok((!stamps.is_empty()).then(|| stamps.concat()))
    }

    /// The names in a folder or under a prefix. Those of folders end in a slash.
    pub fn children(&self, source: &str) -> Result<Vec<String>> {
        match Source::parse(source)? {
            Source::S3(location) => self.runtime.block_on(self.buckets.children(location)),
            Source::Hub(_) => {
                Err(Error::bad_input("the Hub cannot be listed; give a folder or s3://"))
            }
            Source::Local(path) => {
                let entries = std::fs::read_dir(path).map_err(|error| Error::io(path, error))?;
                let name = |entry: std::fs::DirEntry| {
                    Some(
                        entry.file_name().into_string().ok()?
                            + if entry.path().is_dir() { "/" } else { "" },
                    )
                };
                Ok(entries.flatten().filter_map(name).collect())
            }
        }
    }

    /// The folder that holds an archive's contents.
    pub fn unpack(&mut self, file: &Path) -> Result<PathBuf> {
        let identity = identity(file).map_err(|error| Error::io(file, error))?;
        self.cached(&format!("archive {identity}"), |staging| {
            archive::unpack(file, &file.display().to_string(), staging)
        })
    }

    /// A folder that holds `contents` under `name`.
    pub fn keep(&mut self, name: &str, contents: &[u8]) -> Result<PathBuf> {
        self.cached(&format!("embedded {name} {}", crc32fast::hash(contents)), |staging| {
            staging.reserve(contents.len() as u64)?;
            let path = staging.files().join(name);
            std::fs::write(&path, contents).map_err(|error| Error::io(&path, error))
        })
    }

    /// A folder that `fill` has filled, now or for an earlier call with the same `identity`.
    pub fn made(
        &mut self,
        identity: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        self.cached(identity, |staging| fill(&staging.files()))
    }

    fn cached(
        &mut self,
        identity: &str,
        fill: impl FnOnce(&mut cache::Staging) -> Result<()>,
    ) -> Result<PathBuf> {
        let entry = match self.cache.look_up(identity)? {
            cache::Lookup::Hit(entry) => entry,
            cache::Lookup::Miss(mut staging) => {
                fill(&mut staging)?;
                staging.publish()?
            }
        };
        let files = entry.files();
        self.in_use.push(entry);
        Ok(files)
    }
}

fn identity(file: &Path) -> std::io::Result<String> {
    let about = file.metadata()?;
    // The change time moves on any write, even one that restores the modification time.
    let marks = (about.dev(), about.ino(), about.len(), about.ctime(), about.ctime_nsec());
    Ok(format!("{} {marks:?}", file.display()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

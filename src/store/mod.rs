//! Folders, files, archives and S3 become local paths. Sources are never written to.
//!
//! Everything here blocks, so it runs on a thread of its own.

mod archive;
mod cache;
mod s3;

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub use archive::archive_stem;
use cache::{Cache, Entry};

use crate::{config::Size, error::Failure};

/// What it returns stays in place for as long as it lives.
pub struct Store {
    cache: Cache,
    in_use: Vec<Entry>,
    runtime: tokio::runtime::Handle,
}

impl Store {
    pub fn new(cache_dir: Option<PathBuf>, cache_size: Size) -> Self {
        Self {
            cache: Cache::new(cache_dir, cache_size),
            in_use: Vec::new(),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    /// The local file or folder that `source` stands for.
    pub fn fetch(&mut self, source: &str) -> Result<PathBuf, Failure> {
        let path = match source.split_once("://") {
            Some(("s3", location)) => {
                let (entry, path) = self.runtime.block_on(s3::fetch(location, &self.cache))?;
                self.in_use.push(entry);
                return Ok(path);
            }
            None => Path::new(source),
            Some(("file", path)) => Path::new(path),
            Some((scheme, _)) => {
                return Err(Failure::new(format!("{scheme}:// sources are not supported"))
                    .line("give a local path or s3://"));
            }
        };
        path.metadata().map_err(|error| Failure::io(path, error))?;
        Ok(path.to_owned())
    }

    /// The folder that holds an archive's contents.
    pub fn unpack(&mut self, file: &Path) -> Result<PathBuf, Failure> {
        let about = file.metadata().map_err(|error| Failure::io(file, error))?;
        // The change time moves on any write, even one that restores the modification time.
        let identity = (about.dev(), about.ino(), about.len(), about.ctime(), about.ctime_nsec());
        self.cached(&format!("archive {} {identity:?}", file.display()), |staging| {
            archive::unpack(file, &file.display().to_string(), staging)
        })
    }

    /// A folder that holds `contents` under `name`.
    pub fn keep(&mut self, name: &str, contents: &[u8]) -> Result<PathBuf, Failure> {
        self.cached(&format!("embedded {name} {}", crc32fast::hash(contents)), |staging| {
            staging.reserve(contents.len() as u64)?;
            let path = staging.files().join(name);
            std::fs::write(&path, contents).map_err(|error| Failure::io(&path, error))
        })
    }

    fn cached(
        &mut self,
        identity: &str,
        fill: impl FnOnce(&mut cache::Staging) -> Result<(), Failure>,
    ) -> Result<PathBuf, Failure> {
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

/// `name` as a path that cannot leave the folder it is joined to.
fn confined(name: &Path) -> Option<PathBuf> {
    use std::path::Component::{CurDir, Normal};
    let steps = name.components().filter(|step| *step != CurDir);
    steps.map(|step| if let Normal(step) = step { Some(step) } else { None }).collect()
}

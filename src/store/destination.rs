//! Where an output goes, on disk or in S3, and the hidden files beside it while it is written.

use std::{
    fs::{self, File},
    io::{self, ErrorKind::NotFound, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::Once,
};

use berth_core::error::{Error, Result};
use rustix::{fs::XattrFlags, io::Errno};

use crate::{Store, files::not_on_the_hub, s3::Buckets, source::Source};

/// Holds a finished output's note.
const ATTRIBUTE: &str = "user.berth";
const LONGEST_NOTE: usize = 4096;

pub enum Destination {
    Local(PathBuf),
    /// With `bucket/key`.
    S3(Buckets, String),
}

/// `a/b.out` has `a/.b.out.ENDING`.
fn beside(path: impl AsRef<Path>, ending: &str) -> PathBuf {
    let path = path.as_ref();
    path.with_file_name(format!(".{}.{ending}", path.file_name().unwrap_or_default().display()))
}

fn key_beside(location: &str, ending: &str) -> String {
    let (folder, name) = location.rsplit_once('/').unwrap_or_default();
    format!("{folder}/.{name}.{ending}")
}

fn segment_key(location: &str, index: usize) -> String {
    key_beside(location, &format!("partial.{index:06}"))
}

fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == NotFound => Ok(None),
        read => read.map(Some).map_err(|error| Error::io(path, error)),
    }
}

impl Destination {
    pub fn new(store: &Store, destination: &str) -> Result<Self> {
        match Source::parse(destination)? {
            Source::Hub(_) => Err(not_on_the_hub()),
            Source::S3(location) => Ok(Self::S3(store.fork().buckets, location.to_owned())),
            Source::Local(path) => Ok(Self::Local(path.to_owned())),
        }
    }

    /// Always the same name, so that a rerun finds what a crash left.
    pub fn local_partial(&self) -> Option<PathBuf> {
        if let Self::Local(path) = self { Some(beside(path, "partial")) } else { None }
    }

    /// `None` if the output is not there.
    pub fn note(&self) -> Result<Option<String>> {
        let path = match self {
            Self::S3(buckets, location) => return buckets.note_of(location),
            Self::Local(path) if !path.exists() => return Ok(None),
            Self::Local(path) => path,
        };
        let mut buffer = [0; LONGEST_NOTE];
        let note = match rustix::fs::getxattr(path, ATTRIBUTE, &mut buffer) {
            Ok(length) => buffer[..length].to_vec(),
            Err(_) => read_if_there(&beside(path, "origin"))?.unwrap_or_default(),
        };
        Ok(Some(String::from_utf8_lossy(&note).into_owned()))
    }

    pub fn publish(&self, file: &File, partial: &Path, note: &str) -> Result<()> {
        let path = match self {
            Self::S3(buckets, location) => return buckets.upload(partial, None, location, note),
            Self::Local(path) => path,
        };
        let publish = || {
            let noted =
                rustix::fs::fsetxattr(file, ATTRIBUTE, note.as_bytes(), XattrFlags::empty());
            file.sync_all()?;
            fs::rename(partial, path)?;
            // NFS often has no extended attributes.
            noted.or_else(|_: Errno| fs::write(beside(path, "origin"), note))
        };
        publish().map_err(|error| Error::io(path, error))
    }

    pub fn read_progress(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Local(path) => read_if_there(&beside(path, "progress")),
            Self::S3(buckets, location) => buckets.get(&key_beside(location, "progress")),
        }
    }

    pub fn write_progress(&self, progress: &[u8]) -> Result<()> {
        let path = match self {
            Self::Local(path) => path,
            Self::S3(buckets, location) => {
                return buckets.put(&key_beside(location, "progress"), progress.to_vec());
            }
        };
        let fresh = beside(path, "progress.new");
        let write = || -> io::Result<()> {
            let mut file = File::create(&fresh)?;
            file.write_all(progress)?;
            file.sync_all()?;
            fs::rename(&fresh, beside(path, "progress"))
        };
        write().map_err(|error| Error::io(&fresh, error))
    }

    /// Makes this range of the partial file safe.
    pub fn keep_segment(
        &self,
        index: usize,
        file: &File,
        partial: &Path,
        range: Range<u64>,
    ) -> Result<()> {
        match self {
            Self::Local(_) => file.sync_data().map_err(|error| Error::io(partial, error)),
            Self::S3(buckets, location) => {
                buckets.upload(partial, Some(range), &segment_key(location, index), "")
            }
        }
    }

    /// Adds those that are still there to the partial file, unless that is where they are.
    pub fn fetch_segments(&self, count: usize, mut file: &File, partial: &Path) -> Result<()> {
        let Self::S3(buckets, location) = self else { return Ok(()) };
        let keys = Vec::from_iter((0..count).map(|index| segment_key(location, index)));
        buckets.get_each(&keys, |bytes| {
            file.write_all(bytes).map_err(|error| Error::io(partial, error))
        })
    }

    /// What cannot be removed does no harm.
    pub fn forget_progress(&self, segments: usize) {
        match self {
            Self::Local(path) => {
                _ = fs::remove_file(beside(path, "progress.new"));
                _ = fs::remove_file(beside(path, "progress"));
            }
            Self::S3(buckets, location) => {
                // A job may have been killed between a segment and its progress.
                let keys = Vec::from_iter((0..=segments).map(|index| segment_key(location, index)));
                let progress = [key_beside(location, "progress")];
                if let Err(error) = buckets.delete(&keys).and_then(|()| buckets.delete(&progress)) {
                    static WARNING: Once = Once::new();
                    WARNING.call_once(|| tracing::warn!("{error}"));
                }
            }
        }
    }
}

//! Downloads and unpacked archives on disk, shared between processes.
//!
//! An entry is `sources-v1/<hash>/`, with `files/` and a `manifest.json` of their sizes and
//! checksums. It is filled under another name and renamed when whole. A shared lock on the folder
//! marks it as in use, and the kernel drops that lock if its process is killed.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, BufRead, BufReader},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use berth_core::{
    bad_input,
    error::{Error, Kind, Result},
    path::confined,
    units::Size,
};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::cancel::Cancel;

const LAYOUT: &str = "sources-v1";
/// Beside it, a file for each name whose meaning can move, such as a branch on the Hub.
const NOTES: &str = "refs-v1";
const FILES: &str = "files";
const MANIFEST: &str = "manifest.json";

/// Left free on the disk, or a tenth of a disk so small that this is more.
const DISK_RESERVE: u64 = 1 << 30;

/// Each file's size and CRC-32, by its path.
type Manifest = BTreeMap<String, (u64, u32)>;

#[derive(Clone)]
pub struct Cache {
    pub folder: Option<PathBuf>,
    pub limit: Size,
    pub cancel: Cancel,
}

pub enum Lookup {
    Hit(Entry),
    Miss(Staging),
}

pub struct Entry {
    folder: PathBuf,
    in_use: File,
}

/// An entry that is being filled. Dropping it removes what was written.
pub struct Staging {
    folder: TempDir,
    in_use: File,
    root: PathBuf,
    destination: PathBuf,
    limit: Size,
    cancel: Cancel,
    reserved: u64,
    /// The size of every other entry.
    others: u64,
}

impl Cache {
    /// `identity` must change whenever the source does.
    pub fn look_up(&self, identity: &str) -> Result<Lookup> {
        let root = self.root()?;
        self.look_up_in(&root, identity).map_err(|error| unusable(&root, error))
    }

    /// The entry that `fill` has filled, now or for an earlier call with the same `identity`.
    pub fn get_or_fill(
        &self,
        identity: &str,
        fill: impl FnOnce(&mut Staging) -> Result<()>,
    ) -> Result<Entry> {
        match self.look_up(identity)? {
            Lookup::Hit(entry) => Ok(entry),
            Lookup::Miss(mut staging) => fill(&mut staging).and_then(|()| staging.publish()),
        }
    }

    /// As [`Self::look_up`], but a miss makes no room.
    pub fn find(&self, identity: &str) -> Option<Entry> {
        self.root().ok()?.join(hashed(identity)).exists().then_some(())?;
        if let Ok(Lookup::Hit(entry)) = self.look_up(identity) { Some(entry) } else { None }
    }

    /// A read-only cache does without.
    pub fn remember(&self, name: &str, meaning: &str) {
        let Ok(root) = self.root() else { return };
        let folder = root.with_file_name(NOTES);
        _ = fs::create_dir_all(&folder).and_then(|()| {
            let file = tempfile::NamedTempFile::new_in(&folder)?;
            fs::write(&file, meaning)?;
            Ok(file.persist(folder.join(hashed(name)))?)
        });
    }

    pub fn recall(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.root().ok()?.with_file_name(NOTES).join(hashed(name))).ok()
    }

    /// A place that is removed again, even after a crash.
    pub fn scratch(&self) -> Result<Staging> {
        loop {
            let identity = format!("scratch {}", fastrand::u128(..));
            if let Lookup::Miss(staging) = self.look_up(&identity)? {
                return Ok(staging);
            }
        }
    }

    fn look_up_in(&self, root: &Path, identity: &str) -> io::Result<Lookup> {
        let destination = root.join(hashed(identity));
        let existing = exclusively(root, || Ok(Entry::open(&destination).ok()))?;
        if let Some(entry) = existing {
            if entry.is_whole() {
                // The modification time orders eviction. A read-only cache does without.
                _ = entry.in_use.set_modified(SystemTime::now());
                return Ok(Lookup::Hit(entry));
            }
            // A running handler may have written there, and must keep its folder.
            if entry.in_use.try_lock().is_err() {
                return self.look_up_in(root, &format!("{identity}, again"));
            }
            tracing::warn!(folder = %destination.display(), "a cached copy has changed, and is fetched again");
            // Whoever holds the cache's lock may be waiting for this one.
            drop(entry);
            exclusively(root, || fs::remove_dir_all(&destination).or_else(ignore_missing))?;
        }
        exclusively(root, || {
            let others = evict(root, self.limit.0)?;
            let folder = tempfile::Builder::new().prefix("partial-").tempdir_in(root)?;
            fs::create_dir(folder.path().join(FILES))?;
            let in_use = Entry::open(folder.path())?.in_use;
            Ok(Lookup::Miss(Staging {
                folder,
                in_use,
                root: root.to_owned(),
                destination,
                limit: self.limit,
                cancel: self.cancel.clone(),
                reserved: 0,
                others,
            }))
        })
    }

    fn root(&self) -> Result<PathBuf> {
        let create = |folder: &Path| {
            let root = folder.join(LAYOUT);
            DirBuilder::new().recursive(true).mode(0o700).create(&root).map(|()| root)
        };
        if let Some(folder) = &self.folder {
            return create(folder).map_err(|error| unusable(folder, error));
        }
        let variable =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let user_cache =
            variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        let user_cache = user_cache.and_then(|folder| create(&folder.join("berth")).ok());
        if let Some(root) = user_cache.filter(|root| tempfile::tempfile_in(root).is_ok()) {
            return Ok(root);
        }
        // Anyone can write to the temp folder, so a cache there is trusted only if it is ours.
        let user = rustix::process::geteuid().as_raw();
        let folder = std::env::temp_dir().join(format!("berth-{user}"));
        let root = create(&folder).map_err(|error| unusable(&folder, error))?;
        match folder.symlink_metadata() {
            Ok(about) if about.uid() == user => Ok(root),
            _ => Err(unusable(&folder, "it belongs to another user")),
        }
    }
}

impl Entry {
    fn open(folder: &Path) -> io::Result<Self> {
        let in_use = File::open(folder)?;
        in_use.lock_shared()?;
        Ok(Self { folder: folder.to_owned(), in_use })
    }

    pub fn files(&self) -> PathBuf {
        self.folder.join(FILES)
    }

    fn is_whole(&self) -> bool {
        read_manifest(&self.folder)
            .is_some_and(|recorded| survey(&self.files()).is_ok_and(|found| found == recorded))
    }
}

impl Staging {
    pub fn files(&self) -> PathBuf {
        self.folder.path().join(FILES)
    }

    /// A place for a file that is not kept.
    pub fn scratch_file(&self) -> PathBuf {
        self.folder.path().join("scratch")
    }

    /// Makes room for `bytes` that are about to be written, or says which limit they would pass.
    pub fn reserve(&mut self, bytes: u64) -> Result<()> {
        self.cancel.check()?;
        self.reserved = self.reserved.saturating_add(bytes);
        let Some(room) = self.limit.0.checked_sub(self.reserved) else {
            let needed = Size(self.reserved);
            return Err(bad_input!(
                "it needs {needed} or more, but the cache holds {}",
                self.limit
            )
            .advise("raise --cache-size"));
        };
        let lacking = bytes.saturating_sub(self.free_space()?);
        if self.others > room || lacking > 0 {
            let keep = room.min(self.others.saturating_sub(lacking));
            self.others = exclusively(&self.root, || evict(&self.root, keep))
                .map_err(|error| unusable(&self.root, error))?;
            let free = Size(self.free_space()?);
            let needed = Size(bytes);
            if needed > free {
                let cause = format!("{needed} more would fill its disk, which can spare {free}");
                return Err(unusable(&self.root, cause));
            }
        }
        Ok(())
    }

    fn free_space(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.root).map_err(|error| unusable(&self.root, error))?;
        let reserve = DISK_RESERVE.min(disk.f_blocks * disk.f_frsize / 10);
        Ok((disk.f_bavail * disk.f_frsize).saturating_sub(reserve))
    }

    pub fn publish(self) -> Result<Entry> {
        let publish = || {
            fs::remove_file(self.scratch_file()).or_else(ignore_missing)?;
            let manifest = serde_json::to_vec(&survey(&self.files())?)?;
            fs::write(self.folder.path().join(MANIFEST), manifest)?;
            exclusively(&self.root, || {
                // Another process may have got there first, with the same files.
                if self.destination.exists() {
                    return Entry::open(&self.destination);
                }
                fs::rename(self.folder.path(), &self.destination)?;
                Ok(Entry { folder: self.destination.clone(), in_use: self.in_use.try_clone()? })
            })
        };
        publish().map_err(|error| unusable(&self.root, error))
    }
}

fn hashed(identity: &str) -> String {
    hex::encode(&Sha256::digest(identity)[..16])
}

/// Creates the file, and the folders above it.
pub fn create_file(path: &Path) -> Result<File> {
    let folder = fs::create_dir_all(path.parent().unwrap_or(path));
    folder.and_then(|()| File::create(path)).map_err(|error| Error::io(path, error))
}

/// `name` as a path within an entry. `shown` is what messages call it.
pub fn inside(name: &str, shown: &str) -> Result<PathBuf> {
    confined(Path::new(name))
        .ok_or_else(|| bad_input!("{shown} would be written outside the folder"))
}

fn unusable(folder: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(Kind::Unavailable, format!("cannot use the cache in {}: {cause}", folder.display()))
        .advise("point --cache-dir to a writable folder with room")
}

fn ignore_missing(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

/// Keeps other processes from adding or removing entries meanwhile.
fn exclusively<T>(root: &Path, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let lock = File::open(root)?;
    lock.lock()?;
    work()
}

/// Removes what killed processes left, and then the least recently used entries until `keep`
/// bytes remain. Entries in use stay. Returns the size of what remains.
fn evict(root: &Path, keep: u64) -> io::Result<u64> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(root)? {
        let folder = entry?.path();
        let size =
            read_manifest(&folder).map(|files| files.values().map(|(size, _)| size).sum::<u64>());
        if let Ok(used) = folder.metadata().and_then(|about| about.modified()) {
            entries.push((used, size, folder));
        }
    }
    entries.sort();
    let mut total = entries.iter().filter_map(|(_, size, _)| *size).sum();
    for (_, size, folder) in entries {
        let is_idle = || File::open(&folder).is_ok_and(|lock| lock.try_lock().is_ok());
        if (size.is_none() || total > keep) && is_idle() && fs::remove_dir_all(&folder).is_ok() {
            total -= size.unwrap_or(0);
        }
    }
    Ok(total)
}

fn read_manifest(folder: &Path) -> Option<Manifest> {
    serde_json::from_slice(&fs::read(folder.join(MANIFEST)).ok()?).ok()
}

fn survey(files: &Path) -> io::Result<Manifest> {
    let mut manifest = Manifest::new();
    for entry in walkdir::WalkDir::new(files) {
        let entry = entry.map_err(io::Error::other)?;
        let path = entry.path();
        if path.is_dir() {
            continue;
        }
        let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
        let mut size = 0;
        let mut checksum = crc32fast::Hasher::new();
        while let block @ [_, ..] = reader.fill_buf()? {
            let length = block.len();
            checksum.update(block);
            size += length as u64;
            reader.consume(length);
        }
        let name = path.strip_prefix(files).unwrap_or(path).to_string_lossy().into_owned();
        manifest.insert(name, (size, checksum.finalize()));
    }
    Ok(manifest)
}

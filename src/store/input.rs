//! A file of a transform job, a replay or a link, which is read in ranges and not cached.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use berth_core::error::{Error, Result};
use bytes::Bytes;
use crc32fast::Hasher;
use parking_lot::Mutex;

use crate::{Listed, Store, files::not_on_the_hub, identity, s3::Buckets, source::Source};

/// A request to S3 takes as long as this many bytes do.
const LEAST_FETCH: u64 = 2 << 20;
/// Parquet is read in turns, a little of each column.
const KEPT_FETCHES: usize = 64;
/// Of a checksum, for one thread.
const LEAST_SHARE: u64 = 32 << 20;
const LOCAL_STEP: u64 = 1 << 20;
const S3_STEP: u64 = 32 << 20;

pub struct Input {
    pub size: u64,
    place: Place,
}

enum Place {
    Local(File, PathBuf),
    /// It has no size, and can be read only once, from its start.
    Pipe(File, PathBuf),
    /// With what was last fetched, each with its start.
    S3(Buckets, Listed, Mutex<VecDeque<(u64, Bytes)>>),
}

/// An input from some position on.
struct Stream {
    input: Arc<Input>,
    position: u64,
    unread: Bytes,
    step: u64,
}

impl Store {
    pub fn open(&self, file: &Listed) -> Result<Arc<Input>> {
        let place = match Source::parse(&file.source)? {
            Source::Hub(_) => return Err(not_on_the_hub()),
            Source::S3(_) => Place::S3(self.fork().buckets, file.clone(), Mutex::default()),
            Source::Local(path) => {
                let file = File::open(path).map_err(|error| Error::io(path, error))?;
                if path.is_file() {
                    Place::Local(file, path.into())
                } else {
                    Place::Pipe(file, path.into())
                }
            }
        };
        Ok(Arc::new(Input { size: file.size, place }))
    }
}

impl Input {
    /// Text that stays the same only while the file does. It may differ on another machine.
    pub fn stamp(&self) -> Result<String> {
        match &self.place {
            Place::Local(_, path) | Place::Pipe(_, path) => {
                identity(path).map_err(|error| Error::io(path, error))
            }
            Place::S3(_, file, _) => Ok(format!("{} {:?}", file.size, file.etag)),
        }
    }

    /// Text that depends only on what the file holds. Finding it may take reading all of it.
    pub fn digest(&self) -> Result<String> {
        let Place::Local(file, path) = &self.place else { return self.stamp() };
        let threads = std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let share = self.size.div_ceil(threads).max(LEAST_SHARE);
        let checksum = std::thread::scope(|scope| {
            let part = |start: u64| move || checksum_of(file, start..self.size.min(start + share));
            let starts = (share..self.size).step_by(share as usize);
            let others = Vec::from_iter(starts.map(|start| scope.spawn(part(start))));
            let mut whole = part(0)()?;
            for other in others {
                whole.combine(&other.join().map_err(|_| io::Error::other("a thread panicked"))??);
            }
            Ok(whole.finalize())
        });
        Ok(format!("{} {:08x}", self.size, checksum.map_err(|error| Error::io(path, error))?))
    }

    /// `range` lies within the file.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let length = (range.end - range.start) as usize;
        let (buckets, file, kept) = match &self.place {
            _ if length == 0 => return Ok(Bytes::new()),
            Place::Local(file, path) | Place::Pipe(file, path) => {
                return read_local(file, path, range.start, length);
            }
            Place::S3(buckets, file, kept) => (buckets, file, kept),
        };
        let mut kept = kept.lock();
        let holds = |(start, bytes): &(u64, Bytes)| {
            *start <= range.start && range.end <= start + bytes.len() as u64
        };
        let (start, bytes) = match kept.iter().position(holds).and_then(|index| kept.remove(index))
        {
            Some(found) => found,
            None if length as u64 >= LEAST_FETCH => return buckets.read(file, range),
            None => {
                let end = self.size.min(range.start + LEAST_FETCH);
                (range.start, buckets.read(file, range.start..end)?)
            }
        };
        kept.truncate(KEPT_FETCHES - 1);
        kept.push_front((start, bytes.clone()));
        let offset = (range.start - start) as usize;
        Ok(bytes.slice(offset..offset + length))
    }

    /// Its errors hold berth's own.
    pub fn stream(self: &Arc<Self>, position: u64) -> impl Read + Send + use<> {
        Stream { input: self.clone(), position, unread: Bytes::new(), step: LOCAL_STEP }
    }
}

fn read_local(file: &File, path: &Path, start: u64, length: usize) -> Result<Bytes> {
    // Filling it with zeros first takes as long as the read.
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let position = start + bytes.len() as u64;
        let read = rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), position);
        if read.map_err(|error| Error::io(path, error.into()))? == 0 {
            return Err(Error::bad_file(path, "it changed while it was read"));
        }
    }
    bytes.truncate(length);
    Ok(bytes.into())
}

pub fn checksum_of(file: &File, range: Range<u64>) -> io::Result<Hasher> {
    const BLOCK: usize = 128 << 10;
    let mut hasher = Hasher::new();
    let mut block = vec![0; BLOCK];
    for start in range.clone().step_by(BLOCK) {
        let block = &mut block[..BLOCK.min((range.end - start) as usize)];
        file.read_exact_at(block, start)?;
        hasher.update(block);
    }
    Ok(hasher)
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Place::Pipe(pipe, _) = &self.input.place {
            return (&mut &*pipe).read(buffer);
        }
        if self.unread.is_empty() && self.position < self.input.size {
            let range = self.position..self.input.size.min(self.position + self.step);
            self.unread = self.input.read(range).map_err(io::Error::other)?;
            self.position += self.unread.len() as u64;
            if matches!(self.input.place, Place::S3(..)) {
                self.step = S3_STEP.min(4 * self.step);
            }
        }
        let bytes = self.unread.split_to(self.unread.len().min(buffer.len()));
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}

//! A transform job's output, which appears only when it is whole, and can be taken up where a
//! killed job has left it.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Seek, Write},
    path::{Path, PathBuf},
};

use berth_core::error::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{Store, cache::Staging, destination::Destination, input::checksum_of};

pub struct Output {
    destination: Destination,
    file: File,
    partial: PathBuf,
    /// Of all that has been written.
    hasher: crc32fast::Hasher,
    length: u64,
    saved: Option<Saved>,
    /// Holds the partial file of an output that goes to S3.
    _staging: Option<Staging>,
}

/// How much of an output is safe, and what its job needs to go on from there.
#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    length: u64,
    checksum: u32,
    /// How many objects hold it, in S3.
    segments: usize,
    state: String,
}

impl Saved {
    const VERSION: u32 = 1;

    fn of(destination: &Destination) -> Result<Option<Self>> {
        let text = destination.read_progress()?;
        let saved = text.and_then(|text| serde_json::from_slice::<Self>(&text).ok());
        Ok(saved.filter(|saved| saved.version == Self::VERSION))
    }
}

impl Store {
    /// `None` if the output is not there. Otherwise the note that it was finished with, which is
    /// empty if it has none.
    pub fn finished_output(&self, destination: &str) -> Result<Option<String>> {
        Destination::new(self, destination)?.note()
    }

    /// Removes what a job left that was killed just as it finished this output.
    pub fn tidy_output(&self, destination: &str) -> Result<()> {
        let destination = Destination::new(self, destination)?;
        Saved::of(&destination)?.inspect(|saved| destination.forget_progress(saved.segments));
        Ok(())
    }

    /// It is empty until [`Output::resume`].
    pub fn begin_output(&self, destination: &str) -> Result<Output> {
        let destination = Destination::new(self, destination)?;
        let (partial, _staging) = match destination.local_partial() {
            Some(path) => (path, None),
            None => self.cache.scratch().map(|staging| (staging.scratch_file(), Some(staging)))?,
        };
        let open = || {
            fs::create_dir_all(partial.parent().unwrap_or(&partial))?;
            let file = File::options().create(true).read(true).append(true).open(&partial)?;
            file.try_lock().map_err(|_| io::Error::other("another job is writing it"))?;
            Ok(file)
        };
        let file = open().map_err(|error| Error::io(&partial, error))?;
        let hasher = crc32fast::Hasher::new();
        Ok(Output { destination, file, partial, hasher, length: 0, saved: None, _staging })
    }
}

impl Output {
    fn failed(&self, error: io::Error) -> Error {
        Error::io(&self.partial, error)
    }

    /// The state that an earlier job last saved. Call [`Self::resume`] or [`Self::restart`] next.
    pub fn saved_state(&mut self) -> Result<Option<&str>> {
        self.saved = Saved::of(&self.destination)?;
        Ok(self.saved.as_ref().map(|saved| saved.state.as_str()))
    }

    /// Takes up what was written before the saved state. Says whether all of that is still there.
    pub fn resume(&mut self) -> Result<bool> {
        let Some(Saved { length, checksum, segments, .. }) = self.saved else { return Ok(false) };
        self.destination.fetch_segments(segments, &self.file, &self.partial)?;
        let read = self.file.set_len(length).and_then(|()| checksum_of(&self.file, 0..length));
        let hasher = read.map_err(|error| self.failed(error))?;
        if hasher.clone().finalize() != checksum {
            return Ok(false);
        }
        self.hasher = hasher;
        self.length = length;
        Ok(true)
    }

    pub fn restart(&mut self) -> Result<()> {
        self.forget_progress();
        self.file.set_len(0).map_err(|error| self.failed(error))
    }

    fn forget_progress(&mut self) {
        self.saved.take().inspect(|saved| self.destination.forget_progress(saved.segments));
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|error| self.failed(error))
    }

    /// Makes all that has been written outlast this machine.
    pub fn save(&mut self, state: String) -> Result<()> {
        let (start, segments) =
            self.saved.as_ref().map_or((0, 0), |saved| (saved.length, saved.segments));
        let saved = Saved {
            version: Saved::VERSION,
            length: self.length,
            checksum: self.hasher.clone().finalize(),
            segments: segments + 1,
            state,
        };
        self.destination.keep_segment(segments, &self.file, &self.partial, start..self.length)?;
        self.destination.write_progress(serde_json::json!(saved).to_string().as_bytes())?;
        self.saved = Some(saved);
        Ok(())
    }

    /// [`Store::finished_output`] returns the `note`.
    pub fn finish(mut self, note: &str) -> Result<()> {
        self.destination.publish(&self.file, &self.partial, note)?;
        self.forget_progress();
        Ok(())
    }

    /// The same, but the output is what `convert` makes of all that has been written.
    pub fn finish_as(
        mut self,
        note: &str,
        convert: impl FnOnce(&File, &mut BufWriter<WriteAhead<'_>>) -> Result<()>,
    ) -> Result<()> {
        let path = self.partial.with_added_extension("whole");
        let write = |path: &Path| {
            let failed = |error| Error::io(path, error);
            let whole = File::create(path).map_err(failed)?;
            let mut writer = BufWriter::new(WriteAhead { file: &whole, waiting: 0 });
            (&self.file).rewind().map_err(failed)?;
            convert(&self.file, &mut writer)?;
            writer.flush().map_err(failed)?;
            self.destination.publish(&whole, path, note)
        };
        write(&path).inspect_err(|_| _ = fs::remove_file(&path))?;
        self.forget_progress();
        Ok(())
    }
}

/// Has the disk start on what has been written, so that the last sync has little to wait for.
pub struct WriteAhead<'a> {
    file: &'a File,
    waiting: usize,
}

impl Write for WriteAhead<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const STEP: usize = 8 << 20;
        let count = self.file.write(bytes)?;
        self.waiting += count;
        if self.waiting >= STEP {
            self.waiting = 0;
            // It is only advice.
            _ = rustix::fs::fadvise(self.file, 0, None, rustix::fs::Advice::DontNeed);
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.saved.is_none() {
            // It may have been renamed.
            _ = fs::remove_file(&self.partial);
        }
    }
}

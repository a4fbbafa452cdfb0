//! A transform job's inputs, and its outputs, which appear only when they are whole.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use berth_core::{
    bad_input,
    error::{Error, Result},
    path::confined,
};

use crate::{Listed, Store, cache::Staging, source::Source};

pub struct Output {
    file: File,
    partial: PathBuf,
    destination: String,
    /// Holds the partial file of an output that goes to S3.
    _staging: Option<Staging>,
}

impl Output {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| Error::io(&self.partial, error))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // It has been renamed, if all went well.
        _ = fs::remove_file(&self.partial);
    }
}

fn not_on_the_hub() -> Error {
    bad_input!("records come from, and go to, a local path or s3://")
}

fn local_files(root: &Path) -> Result<Vec<Listed>> {
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(root).follow_links(true) {
        let entry = entry.map_err(|error| match error.io_error() {
            Some(cause) => Error::bad_file(error.path().unwrap_or(root), cause),
            None => Error::bad_input(error.to_string()),
        })?;
        let path = entry.path();
        let about = path.metadata().map_err(|error| Error::io(path, error))?;
        let below = path.strip_prefix(root).ok().filter(|_| path != root);
        let name = below.unwrap_or(Path::new(entry.file_name())).display().to_string();
        if !about.is_dir() {
            files.push(Listed { source: path.display().to_string(), name, size: about.len() });
        }
    }
    Ok(files)
}

impl Store {
    /// The file, or every file below the folder or prefix that is not hidden, in order of name.
    pub fn files(&self, source: &str) -> Result<Vec<Listed>> {
        let mut files = match Source::parse(source)? {
            Source::Hub(_) => return Err(not_on_the_hub()),
            Source::S3(location) => self.buckets.files(location)?,
            Source::Local(root) => local_files(root)?,
        };
        // Spark leaves _SUCCESS beside its parts.
        let is_litter =
            |step: &str| step.starts_with('.') || ["_SUCCESS", "__MACOSX"].contains(&step);
        files.retain(|file| {
            !file.name.split('/').any(is_litter) && confined(Path::new(&file.name)).is_some()
        });
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    /// `None` if it exists already.
    pub fn begin_output(&self, destination: &str) -> Result<Option<Output>> {
        let (partial, _staging) = match Source::parse(destination)? {
            Source::Hub(_) => return Err(not_on_the_hub()),
            Source::S3(location) if self.buckets.has(location)? => return Ok(None),
            Source::S3(_) => {
                self.cache.scratch().map(|staging| (staging.scratch_file(), Some(staging)))?
            }
            Source::Local(path) if path.exists() => return Ok(None),
            // Always the same name, so that a rerun writes over what a crash left.
            Source::Local(path) => {
                let name = path.file_name().unwrap_or_default().display();
                (path.with_file_name(format!(".{name}.partial")), None)
            }
        };
        let open = || {
            fs::create_dir_all(partial.parent().unwrap_or(&partial))?;
            let file = File::options().create(true).append(true).open(&partial)?;
            file.try_lock().map_err(|_| std::io::Error::other("another job is writing it"))?;
            file.set_len(0).map(|()| file)
        };
        let file = open().map_err(|error| Error::io(&partial, error))?;
        Ok(Some(Output { file, partial, destination: destination.to_owned(), _staging }))
    }

    pub fn finish_output(&self, output: Output) -> Result<()> {
        match Source::parse(&output.destination)? {
            Source::Hub(_) => Err(not_on_the_hub()),
            Source::S3(location) => self.buckets.upload(&output.partial, location),
            Source::Local(path) => {
                output.file.sync_all().map_err(|error| Error::io(path, error))?;
                fs::rename(&output.partial, path).map_err(|error| Error::io(path, error))
            }
        }
    }
}

//! Lists the input files of a transform job or a replay.

use std::path::Path;

use berth_core::{
    bad_input,
    error::{Error, Result},
    path::confined,
};

use crate::{Listed, Store, source::Source};

/// What Spark, Databricks, Athena, Hadoop, Office and desktops leave beside data.
const LITTER: [&str; 9] = [
    "_SUCCESS",
    "_metadata",
    "_common_metadata",
    "_temporary",
    "_spark_metadata",
    "__MACOSX",
    "__pycache__",
    "Thumbs.db",
    "desktop.ini",
];
const LITTER_STARTS: [&str; 4] = [".", "~$", "_committed_", "_started_"];
const LITTER_ENDS: [&str; 5] = [".metadata", ".crc", "_$folder$", ":Zone.Identifier", "~"];

pub fn not_on_the_hub() -> Error {
    bad_input!("records come from, and go to, a local path or s3://")
}

fn is_litter(step: &str) -> bool {
    LITTER.iter().any(|name| name.eq_ignore_ascii_case(step))
        || LITTER_STARTS.iter().any(|start| step.starts_with(start))
        || LITTER_ENDS.iter().any(|end| step.ends_with(end))
}

fn local_files(root: &Path) -> Result<Vec<Listed>> {
    let is_wanted = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !is_litter(&entry.file_name().to_string_lossy())
    };
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(root).follow_links(true).into_iter().filter_entry(is_wanted)
    {
        let entry = entry.map_err(|error| match error.io_error() {
            Some(cause) => Error::bad_file(error.path().unwrap_or(root), cause),
            None => Error::bad_input(error.to_string()),
        })?;
        let path = entry.path();
        let about = path.metadata().map_err(|error| Error::io(path, error))?;
        let below = path.strip_prefix(root).ok().filter(|_| path != root);
        let name = below.unwrap_or(Path::new(entry.file_name())).display().to_string();
        if !about.is_dir() {
            let source = path.display().to_string();
            files.push(Listed { source, name, size: about.len(), etag: None });
        }
    }
    Ok(files)
}

impl Store {
    /// The file, or every file below the folder or prefix that is not litter, in order of name.
    pub fn files(&self, source: &str) -> Result<Vec<Listed>> {
        let mut files = match Source::parse(source)? {
            Source::Hub(_) => return Err(not_on_the_hub()),
            Source::S3(location) => self.buckets.files(location)?,
            Source::Local(root) => local_files(root)?,
        };
        files.retain(|file| {
            (file.source == source || !file.name.split('/').any(is_litter))
                && confined(Path::new(&file.name)).is_some()
        });
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }
}

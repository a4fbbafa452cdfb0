//! Notices weights that change while they are read.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use berth_checkpoint::mapping_faults;
use berth_core::error::{Error, Kind, Place, Result};

pub struct Stamp {
    files: Vec<(PathBuf, Option<(u64, SystemTime)>)>,
    place: PathBuf,
    faults: u64,
}

fn marks(file: &Path) -> Option<(u64, SystemTime)> {
    let about = file.metadata().ok()?;
    Some((about.len(), about.modified().ok()?))
}

impl Stamp {
    /// `place` is a model's file, or a checkpoint's folder.
    pub fn of(place: &Path) -> Self {
        let is_weights = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            path == place || name.starts_with("model") || name.starts_with("pytorch_model")
        };
        // sentence-transformers keeps some in subfolders.
        let entries = walkdir::WalkDir::new(place).follow_links(true).max_depth(2).into_iter();
        let paths = entries.flatten().map(walkdir::DirEntry::into_path);
        let files = paths.filter(|path| is_weights(path) && path.is_file());
        let files = files.map(|file| (file.clone(), marks(&file))).collect();
        Self { files, place: place.to_owned(), faults: mapping_faults() }
    }

    /// Call it when they have been read, even if that has failed.
    pub fn check(&self) -> Result<()> {
        let changed = self.files.iter().find(|(file, before)| marks(file) != *before);
        let (file, problem) = match changed {
            Some((file, _)) => (file, "it changed while it was read"),
            None if mapping_faults() == self.faults => return Ok(()),
            None => (&self.place, "a file of weights could not be read to its end"),
        };
        let error = Error::new(Kind::Unavailable, problem).at(Place::File(file.clone()));
        Err(error.advise("load it again once it is whole"))
    }
}

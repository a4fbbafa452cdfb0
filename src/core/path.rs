//! Paths that come from files and archives.

use std::path::{Path, PathBuf};

/// `name` as a path that cannot leave the folder it is joined to.
pub fn confined(name: &Path) -> Option<PathBuf> {
    use std::path::Component::{CurDir, Normal};
    let steps = name.components().filter(|step| *step != CurDir);
    steps.map(|step| if let Normal(step) = step { Some(step) } else { None }).collect()
}

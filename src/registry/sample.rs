//! The request that a model's `sample` setting gives.

use std::path::Path;

use bytes::Bytes;

use super::discover::Found;
use crate::error::Failure;

/// `sample` is JSON, or the name of a file beside the model, beside its settings, or from here.
/// Returns the body, and its file's extension.
pub fn read(sample: &str, found: &Found) -> Result<(Bytes, String), Failure> {
    if sample.starts_with(['[', '{']) {
        return Ok((sample.to_owned().into(), "json".into()));
    }
    let own = found.file.with_file_name("");
    let mut beside = [&own]
        .into_iter()
        .filter(|_| found.file.is_file())
        .chain(&found.folders)
        .map(|folder| folder.join(sample));
    let path = beside.find(|path| path.exists()).unwrap_or_else(|| Path::new(sample).to_owned());
    let body = std::fs::read(&path)
        .map_err(|error| Failure::io(&path, error).under("cannot read its sample"))?;
    Ok((body.into(), path.extension().unwrap_or_default().to_string_lossy().to_lowercase()))
}

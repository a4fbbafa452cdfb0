//! The request that a model's `sample` setting gives.

use std::path::{Path, PathBuf};

use berth_codec::image;
use berth_core::{
    error::{Error, Result},
    format::Format,
};
use bytes::Bytes;

/// `sample` is JSON, or the name of a file in one of `folders`, or from here.
/// Returns the body, and its file's extension.
pub fn read(sample: &str, folders: &[PathBuf]) -> Result<(Bytes, String)> {
    if sample.starts_with(['[', '{']) {
        return Ok((sample.to_owned().into(), "json".into()));
    }
    let mut beside = folders.iter().map(|folder| folder.join(sample));
    let path = beside.find(|path| path.exists()).unwrap_or_else(|| Path::new(sample).to_owned());
    let body = std::fs::read(&path)
        .map_err(|error| Error::io(&path, error).under("cannot read its sample"))?;
    Ok((body.into(), path.extension().unwrap_or_default().to_string_lossy().to_lowercase()))
}

/// Returns the content type that its extension stands for, and the body.
pub fn with_content_type(sample: &str, folders: &[PathBuf]) -> Result<(String, Bytes)> {
    let (body, extension) = read(sample, folders)?;
    let content_type = match Format::from_extension(&extension) {
        Some(format) => format.media_type().to_owned(),
        None if image::has_image_extension(&extension) => {
            format!("image/{}", extension.replace("jpg", "jpeg"))
        }
        None if extension == "txt" => "text/plain".to_owned(),
        None => "application/octet-stream".to_owned(),
    };
    Ok((content_type, body))
}

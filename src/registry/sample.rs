//! The request that a model's `sample` setting gives.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::{
    codec::{Format, image},
    error::Failure,
    hosted::Message,
};

/// `sample` is JSON, or the name of a file in one of `folders`, or from here.
/// Returns the body, and its file's extension.
pub fn read(sample: &str, folders: &[PathBuf]) -> Result<(Bytes, String), Failure> {
    if sample.starts_with(['[', '{']) {
        return Ok((sample.to_owned().into(), "json".into()));
    }
    let mut beside = folders.iter().map(|folder| folder.join(sample));
    let path = beside.find(|path| path.exists()).unwrap_or_else(|| Path::new(sample).to_owned());
    let body = std::fs::read(&path)
        .map_err(|error| Failure::io(&path, error).under("cannot read its sample"))?;
    Ok((body.into(), path.extension().unwrap_or_default().to_string_lossy().to_lowercase()))
}

/// The same, as a request with a content type.
pub fn as_message(sample: &str, folders: &[PathBuf]) -> Result<Message, Failure> {
    let (body, extension) = read(sample, folders)?;
    let content_type = match Format::from_extension(&extension) {
        Some(format) => format.media_type().to_owned(),
        None if image::has_image_extension(&extension) => {
            format!("image/{}", extension.replace("jpg", "jpeg"))
        }
        None if extension == "txt" => "text/plain".to_owned(),
        None => "application/octet-stream".to_owned(),
    };
    Ok(Message { body, headers: vec![("content-type".into(), content_type)], ..Message::default() })
}

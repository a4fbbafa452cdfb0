//! Where files come from, and the variables that say how to reach them.

use std::path::Path;

use berth_core::{bad_input, error::Result};

#[derive(Clone)]
pub struct Listed {
    pub source: String,
    /// Its path below what was listed.
    pub name: String,
    pub size: u64,
    /// In S3.
    pub etag: Option<String>,
}

pub enum Source<'a> {
    Local(&'a Path),
    S3(&'a str),
    Hub(&'a str),
}

impl<'a> Source<'a> {
    pub fn parse(source: &'a str) -> Result<Self> {
        match source.split_once("://") {
            None => Ok(Self::Local(Path::new(source))),
            Some(("file", path)) => Ok(Self::Local(Path::new(path))),
            Some(("s3", location)) => Ok(Self::S3(location)),
            Some(("hf", location)) => Ok(Self::Hub(location)),
            Some((scheme, _)) => Err(bad_input!("{scheme}:// sources are not supported")
                .advise("give a local path, s3:// or hf://")),
        }
    }
}

/// `None` for a source that is elsewhere.
pub fn local_path(source: &str) -> Option<&Path> {
    if let Ok(Source::Local(path)) = Source::parse(source) { Some(path) } else { None }
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

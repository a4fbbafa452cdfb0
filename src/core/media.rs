//! What a model reads beside its own tokens: an image, a recording, or a text to rewrite.

use std::ops::Range;

use bytes::Bytes;

use crate::{
    error::{Error, Result},
    tensor::HostTensor,
};

/// A SHA-256.
pub type Digest = [u8; 32];

/// A file, as a caller gives it.
#[derive(Debug, Clone)]
pub enum Media {
    File(Bytes),
    /// It is fetched only if the server's settings allow that.
    Link(String),
}

/// What a tower takes.
#[derive(Debug, Clone)]
pub enum TowerInput {
    Tokens(Vec<u32>),
    /// An image as 1 by channels by height by width, or a spectrum as frames by bands.
    Values(HostTensor),
}

/// What a decoder's cross-attention reads, once its tower has encoded it.
#[derive(Debug)]
pub struct Source {
    pub input: TowerInput,
    /// The rows that the tower makes of it.
    pub length: usize,
}

/// An image in a prompt, or one tile of it.
#[derive(Debug)]
pub struct PromptImage {
    pub pixels: HostTensor,
    /// The tokens that stand for it.
    pub tokens: Range<usize>,
    /// How many of those make one of its rows.
    pub columns: usize,
    /// Of it and of every earlier one.
    pub digest: Digest,
}

impl Media {
    /// A link must have been fetched by now.
    pub fn into_file(self) -> Result<Bytes> {
        match self {
            Self::File(bytes) => Ok(bytes),
            Self::Link(_) => Err(Error::internal("a link has not been fetched")),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::File(bytes) => bytes.len(),
            Self::Link(url) => url.len(),
        }
    }
}

//! Compressed bodies.

use std::io::Read;

use bytes::Bytes;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Deflate,
}

impl Compression {
    /// SageMaker drops the Content-Encoding header, so gzip is also known by its first bytes.
    pub fn recognise(body: &[u8]) -> Option<Self> {
        body.starts_with(&[0x1f, 0x8b, 0x08]).then_some(Self::Gzip)
    }

    /// `None` when the result would pass `limit` bytes.
    pub fn expand(self, body: &[u8], limit: usize) -> Result<Option<Bytes>> {
        let (name, decoder): (_, Box<dyn Read>) = match self {
            Self::Gzip => ("gzip", Box::new(MultiGzDecoder::new(body))),
            Self::Deflate => ("deflate", Box::new(ZlibDecoder::new(body))),
        };
        let mut expanded = Vec::new();
        let read = decoder.take((limit as u64).saturating_add(1)).read_to_end(&mut expanded);
        read.map_err(|error| Error::bad_input(format!("the body is not valid {name}: {error}")))?;
        Ok((expanded.len() <= limit).then(|| expanded.into()))
    }
}

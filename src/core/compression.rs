//! Compressed bodies.

use std::io::Read;

use bytes::Bytes;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use crate::{bad_input, error::Result};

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

    /// `allow` hears of each size that the result reaches, and may refuse it.
    pub fn expand(self, body: &[u8], allow: impl Fn(usize) -> Result<()>) -> Result<Bytes> {
        const STEP: u64 = 1 << 20;
        let (name, mut decoder): (_, Box<dyn Read>) = match self {
            Self::Gzip => ("gzip", Box::new(MultiGzDecoder::new(body))),
            Self::Deflate => ("deflate", Box::new(ZlibDecoder::new(body))),
        };
        let invalid = |error| bad_input!("the body is not valid {name}: {error}");
        let mut expanded = Vec::new();
        while (&mut decoder).take(STEP).read_to_end(&mut expanded).map_err(invalid)? > 0 {
            allow(expanded.len())?;
        }
        Ok(expanded.into())
    }
}

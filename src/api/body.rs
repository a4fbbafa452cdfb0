//! Reads a request's body, up to the size limit before and after decompression.

use actix_web::{HttpRequest, web};
use bytes::Bytes;
use futures_util::StreamExt;

use super::header;
use crate::{
    codec::compression::Compression,
    config::{Limit, Size},
    error::{Error, Kind, Result, quoted},
};

/// A larger Content-Length is believed only as its bytes arrive.
const MAX_RESERVATION: usize = 64 << 20;

pub struct Body {
    bytes: Bytes,
    compression: Option<(Compression, Limit<Size>)>,
}

/// Where a body comes from.
pub trait Source {
    /// One that `is_raw` may start with any bytes at all, so gzip cannot be told from them.
    async fn read(self, limit: &Limit<Size>, is_raw: bool) -> Result<Body>;
}

impl Source for (&HttpRequest, web::Payload) {
    async fn read(self, limit: &Limit<Size>, is_raw: bool) -> Result<Body> {
        read(self.0, self.1, limit, is_raw).await
    }
}

/// One that has been read already.
impl Source for Bytes {
    async fn read(self, _: &Limit<Size>, _: bool) -> Result<Body> {
        Ok(Body { bytes: self, compression: None })
    }
}

async fn read(
    http: &HttpRequest,
    mut payload: web::Payload,
    limit: &Limit<Size>,
    is_raw: bool,
) -> Result<Body> {
    let compression = match header(http, "content-encoding").map(str::to_lowercase).as_deref() {
        None | Some("identity") => None,
        Some("gzip" | "x-gzip") => Some(Compression::Gzip),
        Some("deflate") => Some(Compression::Deflate),
        Some(other) => {
            let message =
                format!("Content-Encoding {} is not supported; use gzip or deflate", quoted(other));
            return Err(Error::new(Kind::UnsupportedMedia, message));
        }
    };
    let most = limit.value.0 as usize;
    let stated = header(http, "content-length").and_then(|length| length.parse().ok()).unwrap_or(0);
    if stated > most {
        return Err(too_large("the body", limit));
    }
    let mut bytes = Vec::with_capacity(stated.min(MAX_RESERVATION));
    while let Some(chunk) = payload.next().await {
        let chunk = chunk
            .map_err(|error| Error::bad_input(format!("the body could not be read: {error}")))?;
        if bytes.len() + chunk.len() > most {
            return Err(too_large("the body", limit));
        }
        bytes.extend_from_slice(&chunk);
    }
    let compression = compression.or_else(|| Compression::recognise(&bytes).filter(|_| !is_raw));
    Ok(Body {
        bytes: bytes.into(),
        compression: compression.map(|compression| (compression, limit.clone())),
    })
}

impl Body {
    /// The most bytes that decoding may have to go through.
    pub fn size(&self) -> usize {
        self.compression.as_ref().map_or(self.bytes.len(), |(_, limit)| limit.value.0 as usize)
    }

    pub fn is_compressed(&self) -> bool {
        self.compression.is_some()
    }

    pub fn expand(self) -> Result<Bytes> {
        let Some((compression, limit)) = self.compression else { return Ok(self.bytes) };
        compression
            .expand(&self.bytes, limit.value.0 as usize)?
            .ok_or_else(|| too_large("once decompressed, the body", &limit))
    }
}

pub fn too_large(what: &str, limit: &Limit<Size>) -> Error {
    Error::new(Kind::TooLarge, format!("{what} is larger than the limit of {limit}"))
}

//! Reads a request's body, within the size limit and the memory for requests.

use std::{fmt::Display, pin::pin};

use berth_core::{
    bad_input,
    compression::Compression,
    error::{Error, Kind, Result, quoted},
};
use berth_serve::{RequestContext, check_size};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

/// A larger Content-Length is believed only as its bytes arrive.
const MAX_RESERVATION: usize = 64 << 20;

pub fn compression_named(name: Option<&str>) -> Result<Option<Compression>> {
    match name.map(str::to_lowercase).as_deref() {
        None | Some("identity") => Ok(None),
        Some("gzip" | "x-gzip") => Ok(Some(Compression::Gzip)),
        Some("deflate") => Ok(Some(Compression::Deflate)),
        Some(other) => Err(Error::new(
            Kind::UnsupportedMedia,
            format!("Content-Encoding {} is not supported; use gzip or deflate", quoted(other)),
        )),
    }
}

/// The size limit leaves out this many bytes of `framing`.
pub async fn collect(
    chunks: impl Stream<Item = Result<Bytes, impl Display>>,
    stated: usize,
    framing: usize,
    context: &RequestContext,
) -> Result<Bytes> {
    let limit = &context.app.settings.max_request_size;
    check_size("the body", stated.saturating_sub(framing), limit)?;
    context.memory.check(stated)?;
    let mut chunks = pin!(chunks);
    let mut bytes = Vec::with_capacity(stated.min(MAX_RESERVATION));
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| bad_input!("the body could not be read: {error}"))?;
        let size = bytes.len() + chunk.len();
        check_size("the body", size.saturating_sub(framing), limit)?;
        context.memory.grow_to(size)?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes.into())
}

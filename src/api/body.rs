//! Reads a request's body, within the size limit and the memory for requests.

use std::{fmt::Display, pin::pin, sync::Arc};

use actix_web::{HttpRequest, web};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

use super::{
    State,
    call::Call,
    header,
    memory::{Reading, Room},
};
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
    room: Arc<Room>,
}

/// Where a body comes from.
pub trait Source {
    /// One that `is_raw` may start with any bytes at all, so gzip cannot be told from them.
    async fn read(self, state: &State, call: &Call, is_raw: bool) -> Result<Body>;
}

impl Source for (&HttpRequest, web::Payload) {
    async fn read(self, state: &State, call: &Call, is_raw: bool) -> Result<Body> {
        let (http, payload) = self;
        let compression = compression_named(header(http, "content-encoding"))?;
        let stated = header(http, "content-length").and_then(|length| length.parse().ok());
        let bytes = collect(payload, stated.unwrap_or(0), 0, state, call).await?;
        let compression =
            compression.or_else(|| Compression::recognise(&bytes).filter(|_| !is_raw));
        Ok(Body::new(bytes, compression, state, call))
    }
}

/// One that has been read already.
impl Source for Bytes {
    async fn read(self, state: &State, call: &Call, _: bool) -> Result<Body> {
        Ok(Body::new(self, None, state, call))
    }
}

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
    state: &State,
    call: &Call,
) -> Result<Bytes> {
    let limit = &state.settings.max_request_size;
    check_size("the body", stated.saturating_sub(framing), limit)?;
    call.room.check(stated)?;
    let (mut chunks, mut bytes) = (pin!(chunks), Vec::with_capacity(stated.min(MAX_RESERVATION)));
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk
            .map_err(|error| Error::bad_input(format!("the body could not be read: {error}")))?;
        let size = bytes.len() + chunk.len();
        check_size("the body", size.saturating_sub(framing), limit)?;
        call.room.grow_to(size)?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes.into())
}

impl Body {
    pub fn new(bytes: Bytes, compression: Option<Compression>, state: &State, call: &Call) -> Self {
        let compression = compression.map(|own| (own, state.settings.max_request_size.clone()));
        Self { bytes, compression, room: call.room.clone() }
    }

    /// The most bytes that decoding may have to go through.
    pub fn size(&self) -> usize {
        self.compression.as_ref().map_or(self.bytes.len(), |(_, limit)| limit.value.0 as usize)
    }

    /// Decompresses it, and takes the room that reading it needs.
    pub fn open(self, reading: Reading) -> Result<Bytes> {
        self.open_at(|bytes| reading.cost(bytes))
    }

    pub fn open_at(self, cost: impl FnOnce(&[u8]) -> usize) -> Result<Bytes> {
        let bytes = match &self.compression {
            Some((compression, limit)) => compression.expand(&self.bytes, |size| {
                check_size("once decompressed, the body", size, limit)?;
                self.room.grow_to(self.bytes.len() + size)
            })?,
            None => self.bytes,
        };
        self.room.grow_to(cost(&bytes)).map(|()| bytes)
    }
}

fn check_size(what: &str, size: usize, limit: &Limit<Size>) -> Result<()> {
    match size as u64 <= limit.value.0 {
        true => Ok(()),
        false => Err(too_large(what, limit)),
    }
}

pub fn too_large(what: &str, limit: &Limit<Size>) -> Error {
    Error::new(Kind::TooLarge, format!("{what} is larger than the limit of {limit}"))
}

//! Takes in a message under the same limits as an HTTP body, before tonic decodes it.

use std::{pin::pin, sync::Arc};

use berth_codec::kserve::grpc_cost as cost;
use berth_core::{bail, compression::Compression, error::Result};
use berth_serve::RequestContext;
use bytes::Bytes;
use futures_util::StreamExt;
use http_body_util::{BodyExt, Full};
use tonic::{
    body::Body,
    codegen::http::{HeaderMap, Request},
};

use crate::body;

/// Whether it is compressed, and its length.
pub const PREFIX: usize = 5;

pub fn compression_of(headers: &HeaderMap) -> Result<Option<Compression>> {
    body::compression_named(headers.get("grpc-encoding").and_then(|name| name.to_str().ok()))
}

pub async fn admit(context: &Arc<RequestContext>, request: Request<Body>) -> Result<Request<Body>> {
    let (head, frames) = request.into_parts();
    let compression = compression_of(&head.headers)?;
    let read = async {
        let mut chunks = pin!(frames.into_data_stream().peekable());
        let first = chunks.as_mut().peek().await.and_then(|first| first.as_ref().ok());
        let stated = first.and_then(|first| length_in(first)).map_or(0, |length| PREFIX + length);
        let framed = body::collect(chunks, stated, PREFIX, context).await?;
        open(context, framed, compression).await
    };
    let framed = context.within_longest(read).await?;
    Ok(Request::from_parts(head, Body::new(Full::new(framed))))
}

/// The message with its prefix, decompressed, and charged for what decoding it takes.
pub async fn open(
    context: &Arc<RequestContext>,
    framed: Bytes,
    compression: Option<Compression>,
) -> Result<Bytes> {
    let is_compressed = framed.first() == Some(&1);
    if length_in(&framed).is_none_or(|length| PREFIX + length != framed.len()) {
        bail!("the call does not hold one whole message");
    }
    if is_compressed && compression.is_none() {
        bail!("the message is compressed, and grpc-encoding does not say how");
    }
    let compression = compression.filter(|_| is_compressed);
    let message =
        berth_serve::Body { bytes: framed.slice(PREFIX..), compression, context: context.clone() };
    let size = message.size();
    let open = move || {
        let bytes = message.expand()?;
        message.context.memory.grow_to(cost::of_message(&bytes))?;
        let length = (bytes.len() as u32).to_be_bytes();
        Ok(if is_compressed { Bytes::from([&[0][..], &length, &bytes].concat()) } else { framed })
    };
    context.admit(size, open).await
}

pub fn length_in(framed: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*framed.get(1..)?.first_chunk()?) as usize)
}

//! Takes in a call's one message under the same limits as an HTTP body, before tonic decodes it.

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use tonic::{body::Body, codegen::http::Request};

use super::cost;
use crate::{
    api::{State, body, call::Call, exchange},
    error::{Error, Result},
};

/// Whether it is compressed, and its length.
const PREFIX: usize = 5;

pub async fn admit(state: &State, call: &Call, request: Request<Body>) -> Result<Request<Body>> {
    let (head, frames) = request.into_parts();
    let encoding = head.headers.get("grpc-encoding").and_then(|name| name.to_str().ok());
    let compression = body::compression_named(encoding)?;
    let read = body::collect(frames.into_data_stream(), 0, PREFIX, state, call);
    let framed = exchange::within_longest(state, call, read).await?;
    let is_compressed = match framed[..] {
        [flag @ (0 | 1), a, b, c, d, ref message @ ..]
            if u32::from_be_bytes([a, b, c, d]) as usize == message.len()
                && (flag == 0 || compression.is_some()) =>
        {
            flag == 1
        }
        _ => return Err(Error::bad_input("the call does not hold one whole message")),
    };
    let compression = compression.filter(|_| is_compressed);
    let message = body::Body::new(framed.slice(PREFIX..), compression, state, call);
    let size = message.size();
    let open = move || {
        let message = message.open_at(cost::of_message)?;
        let length = (message.len() as u32).to_be_bytes();
        Ok(if is_compressed { Bytes::from([&[0][..], &length, &message].concat()) } else { framed })
    };
    Ok(Request::from_parts(head, Body::new(Full::new(state.pool.admit(size, open).await?))))
}

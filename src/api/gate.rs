//! What happens around every HTTP request: its id, access, the log, the counts and its error's body.

use std::{convert::Infallible, sync::Arc};

use actix_web::{
    HttpMessage,
    body::{BodySize, BoxBody, MessageBody, SizedStream},
    dev::{ServiceRequest, ServiceResponse},
    http::{
        ConnectionType,
        header::{HeaderName, HeaderValue},
    },
    middleware::Next,
};
use futures_util::stream;

use super::{
    Shared, State,
    call::{Call, check_key},
    connections::Connection,
    errors::Protocol,
    kserve, kserve_v1, query, sagemaker,
};
use crate::{
    config::Models,
    error::{Error, Kind},
};

pub fn is_health(path: &str) -> bool {
    match Protocol::of_path(path) {
        Protocol::V1 => kserve_v1::is_health(path),
        Protocol::V2 => kserve::is_health(path),
        _ => sagemaker::is_health(path),
    }
}

pub async fn wrap(
    state: Shared,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    // The path as the router reads it, so that an encoded one cannot pass for health.
    let path = request.match_info().as_str();
    let header = |name: &str| request.headers().get(name).map(HeaderValue::as_bytes);
    let (mut call, is_health) =
        (Call::new(&state, Protocol::of_path(path), header), is_health(path));
    let in_query = query(request.request())
        .into_iter()
        .filter(|(key, name)| key == "adapter" && !name.is_empty());
    call.adapters.extend(in_query.map(|(_, name)| name));
    let seat = request.conn_data::<Connection>().map_or(Ok(()), Connection::check);
    let (call, has_seat) = (Arc::new(call), seat.is_ok());
    let access = seat.and_then(|()| check_key(&state, header("authorization")));
    request.extensions_mut().insert(call.clone());

    let mut response = match access {
        Err(error) if !is_health => request.error_response(error),
        _ => next.call(request).await?,
    };
    let error = response.response().error().and_then(|error| error.as_error::<Error>()).cloned();
    if !is_health {
        // A handler script may send a bad status with a body of its own.
        let status =
            Some(response.status().as_u16()).filter(|&status| status >= 400 && error.is_none());
        let own =
            status.map(|status| Error::new(Kind::Handler(status), "the handler chose this status"));
        call.record(&state, error.as_ref().or(own.as_ref()));
    }
    if let Some(error) = &error {
        let generates = call.model.get().is_some_and(|model| model.kind == Models::Decoder);
        response = response.into_response(call.protocol.response(error, generates));
    }

    let head = response.response_mut().head_mut();
    for (name, value) in call.reply_headers(error.is_none()) {
        if let Ok(value) = HeaderValue::try_from(value) {
            head.headers.insert(HeaderName::from_static(name), value);
        }
    }
    if state.health.is_stopping() || !has_seat {
        head.set_connection_type(ConnectionType::Close);
    }
    Ok(response.map_body(|_, body| in_pieces(body, &state)))
}

/// A large reply counts against the memory for requests until its client has read it. Given
/// whole, it would be copied into a buffer that lasts as long as the connection.
fn in_pieces(body: BoxBody, state: &State) -> BoxBody {
    const PIECE: usize = 256 << 10;
    if !matches!(body.size(), BodySize::Sized(size) if size > PIECE as u64) {
        return body;
    }
    let mut rest = match body.try_into_bytes() {
        Ok(bytes) => state.memory.holding(bytes),
        Err(stream) => return stream,
    };
    let size = rest.len();
    let pieces = std::iter::from_fn(move || {
        (!rest.is_empty()).then(|| Ok::<_, Infallible>(rest.split_to(rest.len().min(PIECE))))
    });
    SizedStream::new(size as u64, stream::iter(pieces)).boxed()
}

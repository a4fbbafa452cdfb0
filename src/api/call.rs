//! What happens around every request: its id, access, the log and the counts.

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use actix_web::{
    HttpMessage, HttpRequest,
    body::BoxBody,
    dev::{ServiceRequest, ServiceResponse},
    http::{
        ConnectionType,
        header::{HeaderName, HeaderValue},
    },
    middleware::Next,
};
use subtle::ConstantTimeEq;

use super::{Shared, errors::ErrorShape, header as header_of, kserve, kserve_v1, sagemaker};
use crate::{
    config::Models,
    error::{Error, Kind, shortened},
    registry::Model,
};

const REQUEST_ID: &str = "x-request-id";
const MAX_ID_LENGTH: usize = 128;

/// One request, as its handler and this module both see it.
pub struct Call {
    pub started: Instant,
    /// From a header, or made up.
    pub id: String,
    /// The id in a v2 body.
    pub body_id: OnceLock<String>,
    pub model: OnceLock<Arc<Model>>,
}

impl Call {
    fn new(request: &HttpRequest) -> Self {
        let given = [sagemaker::INFERENCE_ID, REQUEST_ID]
            .into_iter()
            .find_map(|name| header_of(request, name));
        let id = match given {
            Some(id) => id[..id.len().min(MAX_ID_LENGTH)].to_owned(),
            None => format!("{:016x}", fastrand::u64(..)),
        };
        Self::with_id(id)
    }

    pub fn with_id(id: String) -> Self {
        Self { started: Instant::now(), id, body_id: OnceLock::new(), model: OnceLock::new() }
    }
}

pub async fn wrap(
    state: Shared,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    let call = Arc::new(Call::new(request.request()));
    request.extensions_mut().insert(call.clone());
    // The path as the router reads it, so that an encoded one cannot pass for health.
    let path = request.match_info().as_str();
    let shape = ErrorShape::of_path(path);
    let is_health = match shape {
        ErrorShape::V1 => kserve_v1::is_health(path),
        ErrorShape::V2 => kserve::is_health(path),
        _ => sagemaker::is_health(path),
    };
    let protocol = shape.protocol();

    let mut response = match &state.settings.api_key {
        Some(key) if !is_health && !has_bearer(request.request(), key) => request.error_response(
            Error::new(Kind::Unauthenticated, "send the API key as Authorization: Bearer KEY"),
        ),
        _ => next.call(request).await?,
    };

    let (status, model) = (response.status(), call.model.get());
    let (id, name) = (call.id.as_str(), model.map(|model| model.name.as_str()));
    let body_id = || call.body_id.get().map(|id| shortened(id, MAX_ID_LENGTH));
    let milliseconds = || (call.started.elapsed().as_secs_f64() * 1e6).round() / 1e3;
    if let Some(error) =
        response.response().error().and_then(|error| error.as_error::<Error>()).cloned()
    {
        if !is_health {
            let (status, error) = (status.as_u16(), error.redacted());
            tracing::warn!(
                id,
                body_id = body_id(),
                protocol,
                model = name,
                status,
                ms = milliseconds(),
                error,
                "request failed"
            );
        }
        let generates = model.is_some_and(|model| model.kind == Models::Text);
        response = response.into_response(shape.response(&error, generates));
    } else if model.is_some() {
        tracing::debug!(
            id,
            body_id = body_id(),
            protocol,
            model = name,
            ms = milliseconds(),
            "request answered"
        );
    }
    if model.is_some() || !(status.is_success() || is_health) {
        state.metrics.count_request(model.map(|model| &*model.metrics), protocol, status.as_u16());
    }

    let head = response.response_mut().head_mut();
    if let Ok(id) = HeaderValue::from_str(id) {
        head.headers.insert(HeaderName::from_static(REQUEST_ID), id);
    }
    if state.health.is_stopping() {
        head.set_connection_type(ConnectionType::Close);
    }
    Ok(response)
}

fn has_bearer(request: &HttpRequest, key: &str) -> bool {
    let credentials = header_of(request, "authorization").and_then(|value| value.split_once(' '));
    credentials.is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case("bearer")
            && bool::from(token.trim().as_bytes().ct_eq(key.as_bytes()))
    })
}

//! The path that every inference takes, whatever its dialect: read, decode, infer, encode.

use std::sync::Arc;

use actix_web::{HttpRequest, web};
use bytes::Bytes;

use super::{State, body, call::Call, header};
use crate::{
    codec::Encoded,
    error::{Error, Kind, Result, quoted},
    registry::Model,
    servable::{Request, Response},
};

/// One request's translation to and from plain data. Both steps may run off the I/O threads.
pub trait Dialect: Send + 'static {
    /// What decoding learned that encoding needs.
    type Plan: Send + 'static;
    /// What the reply's headers need.
    type Heading: Send + 'static;

    /// Whether the body may start with any bytes at all, so that gzip cannot be told from them.
    fn is_raw(&self) -> bool {
        false
    }

    fn decode(self, body: Bytes, model: &Model, call: &Call) -> Result<(Request, Self::Plan)>;

    fn encode(
        plan: Self::Plan,
        response: &Response,
        model: &Model,
        call: &Call,
    ) -> Result<(Encoded, Self::Heading)>;
}

pub async fn run<D: Dialect>(
    state: &State,
    model: &Arc<Model>,
    call: Arc<Call>,
    http: &HttpRequest,
    payload: web::Payload,
    dialect: Result<D>,
) -> Result<(Vec<u8>, D::Heading)> {
    call.model.get_or_init(|| model.clone());
    let timeout = &model.settings.request_timeout;
    let deadline = call.started + timeout.value;
    let answer = async {
        let dialect = dialect?;
        refuse_adapter(adapter_outside_body(http).as_deref())?;
        let body =
            body::read(http, payload, &state.settings.max_request_size, dialect.is_raw()).await?;

        let (for_decoding, size) = ((model.clone(), call.clone()), body.size());
        let decode = move || {
            let (model, call) = for_decoding;
            model.metrics.decode.time(|| dialect.decode(body.expand()?, &model, &call))
        };
        let (request, plan) = state.pool.admit(size, decode).await?;
        let response = model.servable.infer(request, deadline).await?;

        let (model, size) = (model.clone(), response.size_in_bytes());
        let encode = move || {
            let (encoded, heading) =
                model.metrics.encode.time(|| D::encode(plan, &response, &model, &call))?;
            model.metrics.non_finite.inc_by(encoded.non_finite);
            Ok((encoded.body, heading))
        };
        state.pool.run(size, encode).await
    };
    tokio::select! {
        biased;
        answer = answer => answer,
        () = tokio::time::sleep_until(deadline.into()) => Err(Error::deadline(timeout)),
        error = state.health.given_up() => Err(error),
    }
}

fn adapter_outside_body(http: &HttpRequest) -> Option<String> {
    header(http, "x-amzn-sagemaker-adapter-identifier").map(str::to_owned).or_else(|| {
        let query = web::Query::<Vec<(String, String)>>::from_query(http.query_string()).ok()?;
        query
            .0
            .into_iter()
            .find(|(key, name)| key == "adapter" && !name.is_empty())
            .map(|(_, name)| name)
    })
}

/// The base model must never answer in an adapter's place.
pub fn refuse_adapter(name: Option<&str>) -> Result<()> {
    match name {
        Some(name) => Err(Error::new(
            Kind::NotFound,
            format!("there is no adapter {}; this model has none", quoted(name)),
        )),
        None => Ok(()),
    }
}

//! The path that every request with tensors takes, whatever its dialect: read, decode, infer, encode.

use std::{sync::Arc, time::Duration};

use actix_web::{HttpRequest, web};
use bytes::Bytes;

use super::{State, body, call::Call, query};
use crate::{
    codec::Encoded,
    config::Limit,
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
        refuse_adapter(adapters_outside_body(http).first().map(String::as_str))?;
        let body =
            body::read(http, payload, &state.settings.max_request_size, dialect.is_raw()).await?;

        let (for_decoding, size) = ((model.clone(), call.clone()), body.size());
        let decode = move || {
            let (model, call) = for_decoding;
            model.metrics.decode.time(|| dialect.decode(body.expand()?, &model, &call))
        };
        let (request, plan) = state.pool.admit(size, decode).await?;
        let response = model.servable.infer(request, deadline).await?;

        let (model, call, size) = (model.clone(), call.clone(), response.size_in_bytes());
        let encode = move || {
            let (encoded, heading) =
                model.metrics.encode.time(|| D::encode(plan, &response, &model, &call))?;
            model.metrics.non_finite.inc_by(encoded.non_finite);
            Ok((encoded.body, heading))
        };
        state.pool.run(size, encode).await
    };
    within(state, &call, timeout, answer).await
}

/// Gives up on `work` when the request's time, or the server's, is over.
pub async fn within<T>(
    state: &State,
    call: &Call,
    timeout: &Limit<Duration>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        done = work => done,
        () = tokio::time::sleep_until((call.started + timeout.value).into()) => Err(Error::deadline(timeout)),
        error = state.health.given_up() => Err(error),
    }
}

/// The same, for work that comes before the model is known.
pub async fn within_longest<T>(
    state: &State,
    call: &Call,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let models = call
        .model
        .get()
        .into_iter()
        .chain(state.registry.all().filter(|_| call.model.get().is_none()));
    match models.map(|model| &model.settings.request_timeout).max_by_key(|timeout| timeout.value) {
        Some(timeout) => within(state, call, timeout, work).await,
        None => work.await,
    }
}

/// The model that a name stands for, and the adapter if it is an adapter's, which may take a load.
pub async fn resolve<'a>(
    state: &'a State,
    call: &Call,
    name: &str,
    version: Option<&str>,
) -> Result<(&'a Arc<Model>, Option<String>)> {
    match state.registry.get(name, version) {
        Ok(model) => Ok((model, None)),
        Err(_) => within_longest(state, call, state.registry.resolve(name, version)).await,
    }
}

pub fn adapters_outside_body(http: &HttpRequest) -> Vec<String> {
    let in_header = http.headers().get("x-amzn-sagemaker-adapter-identifier");
    let in_header =
        in_header.map(|name| String::from_utf8_lossy(name.as_bytes()).trim().to_owned());
    let in_query =
        query(http).into_iter().filter(|(key, _)| key == "adapter").map(|(_, name)| name);
    in_header.into_iter().chain(in_query).filter(|name| !name.is_empty()).collect()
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

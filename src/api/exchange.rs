//! The path that every request with tensors takes, whatever its dialect: read, decode, infer, encode.

use std::{sync::Arc, time::Duration};

use actix_web::{HttpRequest, web};

use bytes::Bytes;

use super::{Shared, State, body::Source, call::Call, memory::Reading, query, target::Target};
use crate::{
    codec::{Encoded, Fields},
    config::Limit,
    error::{Error, Kind, Result, quoted},
    registry::{Model, Resolved},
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
    state: &Shared,
    model: &Arc<Model>,
    call: Arc<Call>,
    body: impl Source,
    dialect: Result<D>,
) -> Result<(Vec<u8>, D::Heading)> {
    call.model.get_or_init(|| model.clone());
    let timeout = &model.settings.request_timeout;
    let answer = async {
        let dialect = dialect?;
        refuse_adapter(call.adapters.first().map(String::as_str))?;
        let body = body.read(state, &call, dialect.is_raw()).await?;

        let (for_decoding, size) = ((model.clone(), call.clone()), body.size());
        let decode = move || {
            let (model, call) = for_decoding;
            model
                .metrics
                .decode
                .time(|| dialect.decode(body.open(Reading::Tensors)?, &model, &call))
        };
        let (request, plan) = state.pool.admit(size, decode).await?;
        let response = infer(state, model, &call, request).await?;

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

pub async fn infer(
    state: &Shared,
    model: &Arc<Model>,
    call: &Arc<Call>,
    request: Request,
) -> Result<Response> {
    match model.servable.graph() {
        Some(graph) => {
            Target::new(state.clone(), call.clone(), (model.clone(), None))
                .infer_by_steps(graph, request)
                .await
        }
        None => model.servable.infer(request, call.deadline(model)).await,
    }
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
    let timeout = |model: &Arc<Model>| model.settings.request_timeout.clone();
    let longest = || state.registry.all().iter().map(timeout).max_by_key(|timeout| timeout.value);
    let timeout = call.model.get().map(timeout).or_else(longest);
    within(state, call, timeout.as_ref().unwrap_or(&state.settings.usual.request_timeout), work)
        .await
}

/// The model that a name stands for, and the adapter if it is an adapter's, which may take a load.
pub async fn resolve(
    state: &State,
    call: &Call,
    name: &str,
    version: Option<&str>,
) -> Result<Resolved> {
    match state.registry.get(name, version) {
        Ok(model) => Ok((model, None)),
        Err(_) => within_longest(state, call, state.registry.resolve(name, version)).await,
    }
}

/// Reads a whole body, and decodes it off the I/O threads if it is large.
pub async fn decode<T: Send + 'static>(
    state: &State,
    call: &Call,
    body: impl Source,
    decode: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
) -> Result<T> {
    decode_as(Reading::Values, state, call, body, decode).await
}

/// The same, for a body that is known to need less memory.
pub async fn decode_as<T: Send + 'static>(
    reading: Reading,
    state: &State,
    call: &Call,
    body: impl Source,
    decode: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
) -> Result<T> {
    let model = call.model.get().cloned();
    let timed = move |body| match model {
        Some(model) => model.metrics.decode.time(|| decode(body)),
        None => decode(body),
    };
    read_and(reading, state, call, body, timed).await
}

/// Reads a whole body that may hold tensors, and asks one question of it.
pub async fn look(
    state: &State,
    call: &Call,
    body: impl Source,
    question: impl FnOnce(&Bytes) -> bool + Send + 'static,
) -> Result<(bool, Bytes)> {
    read_and(Reading::Tensors, state, call, body, |body| Ok((question(&body), body))).await
}

async fn read_and<T: Send + 'static>(
    reading: Reading,
    state: &State,
    call: &Call,
    body: impl Source,
    work: impl FnOnce(Bytes) -> Result<T> + Send + 'static,
) -> Result<T> {
    let read = async {
        let body = body.read(state, call, false).await?;
        // The room goes with the work, which runs on even if its caller leaves.
        let (size, room) = (body.size(), call.room.clone());
        state.pool.admit(size, move || (body.open(reading).and_then(work), room).0).await
    };
    within_longest(state, call, read).await
}

/// The fields of a JSON body that may be empty, over those of the query.
pub async fn fields(
    state: &State,
    call: &Call,
    http: &HttpRequest,
    payload: web::Payload,
) -> Result<Fields> {
    let mut fields = Fields::of(query(http).into_iter().collect())?;
    let parse = |body: Bytes| match body.trim_ascii() {
        [] => Ok(Fields::default()),
        _ => Fields::parse(&body),
    };
    fields.add(decode(state, call, (http, payload), parse).await?.into_value())?;
    Ok(fields)
}

/// For a load or an unload, which has deadlines of its own.
pub async fn until_stopped(state: &State, work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::select! {
        done = work => done,
        error = state.health.given_up() => Err(error),
    }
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

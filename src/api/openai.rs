//! OpenAI's routes.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, http::Method, web};
use serde_json::json;

use super::{
    Shared,
    call::Call,
    exchange,
    routes::{Routes, about},
    target::Target,
    with_body,
};
use crate::{
    codec::{
        Fields,
        generation::{Exchange, openai},
        tasks,
    },
    config::{InvocationsFormat, StreamFormat},
    error::Result,
    registry::Model,
};

/// A longer list of adapters is cut short; `/adapters` has pages.
const MAX_LISTED: usize = 10_000;

pub fn routes(routes: &mut Routes) {
    let both = |end| [format!("/v1/{end}"), format!("/openai/v1/{end}")];
    for (end, decode, about) in [
        (
            "chat/completions",
            openai::chat as fn(_) -> _,
            about("Continue a chat", "Choices").taking("Chat"),
        ),
        (
            "completions",
            openai::completion,
            about("Continue a prompt", "Choices").taking("Completion"),
        ),
    ] {
        let handler =
            move |state, call, http, payload| generate(state, call, http, payload, decode);
        routes.at(both(end)).on(Method::POST, handler, about);
    }
    for (end, decode, about) in [
        (
            "embeddings",
            tasks::openai::embeddings as fn(_) -> _,
            about("Embed texts", "Embeddings").taking("Embeddings"),
        ),
        (
            "rerank",
            tasks::openai::rerank,
            about("Rank documents for a query", "Ranked").taking("Rerank"),
        ),
    ] {
        let handler = move |state, call, http, payload| perform(state, call, http, payload, decode);
        routes.at(both(end)).on(Method::POST, handler, about);
    }
    routes.at(both("models")).on(
        Method::GET,
        models,
        about("Models and adapters, for OpenAI and KServe", "ModelNames"),
    );
}

async fn generate(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
    decode: fn(Fields) -> Result<Exchange>,
) -> Result<HttpResponse> {
    let decode = move |body: bytes::Bytes| decode(Fields::parse(&body)?);
    let mut exchange = exchange::decode(&state, &call, (&http, payload), decode).await?;
    let target = target_of(state, call.into_inner(), exchange.model.as_deref()).await?;
    target.address(&mut exchange, None)?;
    target.answer(exchange, StreamFormat::Events).await
}

async fn perform(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
    decode: fn(Fields) -> Result<tasks::Exchange>,
) -> Result<HttpResponse> {
    let decode = move |body: bytes::Bytes| decode(Fields::parse(&body)?);
    let exchange = exchange::decode(&state, &call, (&http, payload), decode).await?;
    let target = target_of(state, call.into_inner(), exchange.model.as_deref()).await?;
    let whole = target.within_deadline(target.perform(exchange, None)).await?;
    Ok(with_body(HttpResponse::Ok(), whole.body, None))
}

async fn target_of(state: Shared, call: Arc<Call>, name: Option<&str>) -> Result<Target> {
    // TGI's own examples give every model this name.
    let is_tgi = |model: Arc<Model>| model.settings.text.format == Some(InvocationsFormat::Tgi);
    let is_placeholder = |name: &str| {
        name.is_empty() || (name == "tgi" && state.registry.default_model().is_ok_and(is_tgi))
    };
    let found = match name.filter(|name| !is_placeholder(name)) {
        Some(name) => exchange::resolve(&state, &call, name, None).await?,
        None => (state.registry.default_model()?, None),
    };
    Ok(Target::new(state, call, found))
}

/// KServe's v1 protocol has the same route, and reads `models`.
async fn models(state: Shared) -> HttpResponse {
    let entry = |id: &str, root: Option<&str>, parent: Option<&str>| json!({"id": id, "object": "model", "created": state.started, "owned_by": "berth", "root": root, "parent": parent});
    let mut data = Vec::new();
    for model in state.registry.latest() {
        data.push(entry(&model.name, model.alias.as_deref(), None));
        let adapters = model.adapters.iter().flat_map(|adapters| adapters.list("", MAX_LISTED));
        data.extend(
            adapters.map(|(name, known)| entry(&name, Some(&known.source), Some(&model.name))),
        );
    }
    let names = state.registry.names();
    HttpResponse::Ok().json(json!({"object": "list", "data": data, "models": names}))
}

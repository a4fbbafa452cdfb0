//! OpenAI's routes.

use std::sync::Arc;

use actix_web::http::Method;
use berth_codec::{Fields, Heading, generation, openai, tasks};
use berth_core::{
    error::{Error, Kind, Result},
    format::{InvocationsFormat, StreamFormat},
    raw::{Message, Route},
};
use berth_serve::{
    Reading,
    dispatch::{Exchange, Target},
    registry::Model,
};
use bytes::Bytes;
use serde_json::{Value, json};

use crate::access::ADAPTER;
use crate::http::{
    Incoming, Outgoing, Protocol, Routes, about, generation_exchange, json_reply, pass_on, reason,
};

/// A longer list of adapters is cut short; `/adapters` has pages.
const MAX_LISTED: usize = 10_000;

const PROTOCOL: Protocol = Protocol {
    name: "openai",
    owns: |path| matches!(path.split('/').nth(1), Some("v1" | "openai")),
    is_health: |_| false,
    error_body,
    error_schema: "OpenAiError",
};

pub fn routes(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    let both = |end| [format!("/v1/{end}"), format!("/openai/v1/{end}")];
    let chat = |request| generate(request, "/v1/chat/completions", openai::generation::chat);
    let chatting = about("Continue a chat", "Choices").taking("Chat");
    routes.at(both("chat/completions")).on(Method::POST, chat, chatting);
    let complete = |request| generate(request, "/v1/completions", openai::generation::completion);
    let completing = about("Continue a prompt", "Choices").taking("Completion");
    routes.at(both("completions")).on(Method::POST, complete, completing);
    let embed = |request| perform(request, openai::tasks::embeddings);
    let embedding = about("Embed texts", "Embeddings").taking("Embeddings");
    routes.at(both("embeddings")).on(Method::POST, embed, embedding);
    let rerank = |request| perform(request, openai::tasks::rerank);
    let ranking = about("Rank documents for a query", "Ranked").taking("Rerank");
    routes.at(both("rerank")).on(Method::POST, rerank, ranking);
    let listing = about("Models and adapters, for OpenAI and KServe", "ModelNames");
    routes.at(both("models")).on(Method::GET, models, listing);
}

fn error_body(error: &Error, _: bool) -> Value {
    let kind = if error.status() < 500 { "invalid_request_error" } else { "server_error" };
    let code = reason(error).to_lowercase().replace(' ', "_");
    json!({"error": {"message": error.to_string(), "type": kind, "param": null, "code": code}})
}

async fn generate(
    mut request: Incoming,
    path: &'static str,
    decode: fn(Fields) -> Result<generation::Decoded>,
) -> Result<Outgoing> {
    let read = move |body: Bytes| {
        let fields = Fields::parse(&body)?;
        let model = fields.peek("model").and_then(Value::as_str).map(str::to_owned);
        Ok((body, model, decode(fields)))
    };
    let (body, model, decoded) = request.decode(Reading::Values, read).await?;
    // Only a hook could mend the body.
    if let Err(error) = &decoded
        && !request.app().registry.all().iter().any(|model| model.may_have_hooks())
    {
        return Err(error.clone());
    }
    let target = Arc::new(target(&request, model).await?);
    let answer = async {
        if let Some(hooked) = Box::pin(target.through_hooks(Some(body.clone()))).await? {
            let envelope = request.envelope(Some("application/json"), request.header("accept"));
            let message = Message { body, route: Route::Path(path), ..envelope };
            let context = request.context.clone();
            let exchange =
                Exchange::RawStream(message, Box::new(|_, reply| pass_on(reply, context)));
            return Box::pin(hooked.dispatch(exchange)).await;
        }
        let (mut prompts, reply) = decoded?;
        prompts.model = None;
        target
            .dispatch(generation_exchange((prompts, reply), StreamFormat::Events, error_body))
            .await
    };
    target.within_deadline(answer).await
}

async fn perform(
    mut request: Incoming,
    decode: fn(Fields) -> Result<tasks::Decoded>,
) -> Result<Outgoing> {
    let (mut inputs, reply) =
        request.decode(Reading::Values, move |body| decode(Fields::parse(&body)?)).await?;
    let model = inputs.model.take();
    let encode = move |heading: &Heading, answers| {
        reply(heading, answers)?.encode(&heading.memory).map(Outgoing::json)
    };
    let target = Arc::new(target(&request, model).await?);
    target.within_deadline(target.dispatch(Exchange::Task(inputs, Box::new(encode)))).await
}

async fn target(request: &Incoming, model: Option<String>) -> Result<Target> {
    // TGI's own examples give every model this name.
    let is_tgi = |model: Arc<Model>| model.settings.text.format == Some(InvocationsFormat::Tgi);
    let is_placeholder = |name: &str| {
        name.is_empty()
            || (name == "tgi" && request.app().registry.default_model().is_ok_and(is_tgi))
    };
    match request.target(model.as_deref().filter(|name| !is_placeholder(name))).await {
        // SageMaker's header has named the adapter, whatever the client has put in `model`.
        Err(error) if error.kind == Kind::NotFound && request.header(ADAPTER).is_some() => {
            request.target(None).await.map_err(|_| error)
        }
        found => found,
    }
}

/// KServe's v1 protocol has the same route, and reads `models`.
async fn models(request: Incoming) -> Result<Outgoing> {
    let app = request.app();
    let entry = |id: &str, root: Option<&str>, parent: Option<&str>| json!({"id": id, "object": "model", "created": app.started, "owned_by": "berth", "root": root, "parent": parent});
    let mut data = Vec::new();
    for model in app.registry.latest() {
        data.push(entry(&model.name, model.alias.as_deref(), None));
        let adapters = model.adapters.iter().flat_map(|adapters| adapters.list("", MAX_LISTED));
        for (name, known) in adapters {
            data.push(entry(&name, Some(&known.source), Some(&model.name)));
        }
    }
    json_reply(json!({"object": "list", "data": data, "models": app.registry.names()}))
}

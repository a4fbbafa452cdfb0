//! OpenAI's routes.

use std::sync::Arc;

use actix_web::http::Method;
use berth_codec::{Fields, Heading, openai, tasks};
use berth_core::error::{Error, Result};
use berth_serve::{Reading, dispatch::Exchange};
use serde_json::{Value, json};

use crate::http::{
    Incoming, Outgoing, Protocol, Routes, about, generate_by_name, json_reply, reason,
    target_by_name,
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
    let chat = |request| {
        generate_by_name(
            request,
            Some("/v1/chat/completions"),
            openai::generation::chat,
            error_body,
        )
    };
    let chatting = about("Continue a chat", "Choices").taking("Chat");
    routes.at(both("chat/completions")).on(Method::POST, chat, chatting);
    let complete = |request| {
        generate_by_name(
            request,
            Some("/v1/completions"),
            openai::generation::completion,
            error_body,
        )
    };
    let completing = about("Continue a prompt", "Choices").taking("Completion");
    routes.at(both("completions")).on(Method::POST, complete, completing);
    let respond = |request| generate_by_name(request, None, openai::responses::decode, error_body);
    let responding = about("Continue a chat, as a response", "Response").taking("Responses");
    routes.at(both("responses")).on(Method::POST, respond, responding);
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
    let target = Arc::new(target_by_name(&request, model).await?);
    target.within_deadline(target.dispatch(Exchange::Task(inputs, Box::new(encode)))).await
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

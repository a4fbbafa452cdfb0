//! OpenAI's routes.

use std::sync::Arc;

use actix_web::http::Method;
use berth_codec::{Heading, openai};
use berth_core::error::Result;
use berth_serve::{Reading, dispatch::Exchange};
use serde_json::json;

use crate::http::{
    Incoming, Outgoing, Protocol, Routes, about, generate_by_name, json_reply, openai_error,
    perform_by_name, target_by_name,
};

/// A longer list of adapters is cut short; `/adapters` has pages.
const MAX_LISTED: usize = 10_000;

const PROTOCOL: Protocol = Protocol {
    name: "openai",
    owns: |_, path| matches!(path.split('/').nth(1), Some("v1" | "openai")),
    is_health: |_| false,
    error_body: openai_error,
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
            openai_error,
        )
    };
    let chatting = about("Continue a chat", "Choices").taking("Chat");
    routes.at(both("chat/completions")).on(Method::POST, chat, chatting);
    let complete = |request| {
        generate_by_name(
            request,
            Some("/v1/completions"),
            openai::generation::completion,
            openai_error,
        )
    };
    let completing = about("Continue a prompt", "Choices").taking("Completion");
    routes.at(both("completions")).on(Method::POST, complete, completing);
    let respond =
        |request| generate_by_name(request, None, openai::responses::decode, openai_error);
    let responding = about("Continue a chat, as a response", "Response").taking("Responses");
    routes.at(both("responses")).on(Method::POST, respond, responding);
    let embed = |request| perform_by_name(request, |fields, _| openai::tasks::embeddings(fields));
    let embedding = about("Embed texts", "Embeddings").taking("Embeddings");
    routes.at(both("embeddings")).on(Method::POST, embed, embedding);
    let rerank = |request| perform_by_name(request, |fields, _| openai::tasks::rerank(fields));
    let ranking = about("Rank documents for a query", "Ranked").taking("Rerank");
    routes.at(both("rerank")).on(Method::POST, rerank, ranking);
    let transcribing = about("Transcribe a recording", "Transcript").taking("Recording");
    routes.at(both("audio/transcriptions")).on(
        Method::POST,
        |request| listen(request, false),
        transcribing,
    );
    let translating = about("Translate a recording into English", "Transcript").taking("Recording");
    routes.at(both("audio/translations")).on(
        Method::POST,
        |request| listen(request, true),
        translating,
    );
    let listing = about("Models and adapters, for OpenAI and KServe", "ModelNames");
    routes.at(both("models")).on(Method::GET, models, listing);
}

async fn listen(mut request: Incoming, translates: bool) -> Result<Outgoing> {
    let content_type = request.header("content-type").unwrap_or_default().to_owned();
    let decode = move |body| openai::audio::decode(body, &content_type, translates);
    let (mut inputs, format) = request.decode(Reading::Values, decode).await?;
    // OpenAI's examples give every model this name.
    let name = inputs.model.take();
    let target = match target_by_name(&request, name.clone()).await {
        Err(_) if name.as_deref() == Some("whisper-1") => target_by_name(&request, None).await,
        found => found,
    };
    let target = Arc::new(target?);
    let encode = move |_: &Heading, answers| {
        let (media_type, body) = format.encode(answers)?;
        Ok(Outgoing::new(media_type, body))
    };
    target.within_deadline(target.dispatch(Exchange::Task(inputs, Box::new(encode)))).await
}

/// KServe's v1 protocol has the same route, and reads `models`.
async fn models(request: Incoming) -> Result<Outgoing> {
    let app = request.app();
    let entry = |id: &str, root: Option<&str>, parent: Option<&str>| json!({"id": id, "object": "model", "created": app.started, "owned_by": "berth", "root": root, "parent": parent});
    let mut data = Vec::new();
    for model in app.registry.latest() {
        for name in model.listed_names() {
            let mut listed = entry(name, model.alias.as_deref(), None);
            if let Some(text) = &model.services.info.text {
                listed["max_model_len"] = text.max_length.into();
            }
            data.push(listed);
        }
        let adapters = model.adapters.iter().flat_map(|adapters| adapters.list("", MAX_LISTED));
        for (name, known) in adapters {
            data.push(entry(&name, Some(&known.source), Some(model.shown_name())));
        }
    }
    json_reply(json!({"object": "list", "data": data, "models": app.registry.names()}))
}

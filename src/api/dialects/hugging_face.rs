//! The routes of Hugging Face's own servers, TGI and TEI, which `InferenceClient` calls.

use actix_web::http::Method;
use berth_codec::{tei, tgi};
use berth_config::Like;
use berth_core::{
    error::{Error, Result},
    task::Task,
};
use berth_serve::registry::Service;
use serde_json::{Value, json};

use crate::http::{
    About, Incoming, Outgoing, Protocol, Routes, about, error_type, generate_by_name, json_reply,
    perform_by_name,
};

const OWN_PATHS: [&str; 6] =
    ["/embed", "/embed_sparse", "/generate", "/generate_stream", "/info", "/predict"];

const PROTOCOL: Protocol = Protocol {
    name: "huggingface",
    owns: |method, path| OWN_PATHS.contains(&path) || (path == "/" && method == Method::POST),
    is_health: |_| false,
    error_body,
    error_schema: "KServeError",
};

fn about_root() -> About {
    about("Do what the model is for", "Any").taking("Inputs")
}

pub fn routes_first(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    if matches!(routes.like, Some(Like::Tgi | Like::Tei)) {
        routes.claim(Protocol { owns: |_, path| path == "/rerank", ..PROTOCOL });
    }
    if routes.like == Some(Like::Tei) {
        routes.claim(Protocol { owns: |_, path| path == "/invocations", ..PROTOCOL });
        routes.at(["/invocations"]).on(Method::POST, root, about_root());
    }
}

pub fn routes(routes: &mut Routes) {
    routes.at(["/"]).on(Method::POST, root, about_root());
    let generate = |request| generate_by_name(request, None, tgi::generate, error_body);
    let generating = about("Continue a prompt", "Document").taking("Inputs");
    routes.at(["/generate"]).on(Method::POST, generate, generating);
    let stream = |request| generate_by_name(request, None, tgi::generate_stream, error_body);
    let streaming = about("Continue a prompt, as it comes", "Events").taking("Inputs");
    routes.at(["/generate_stream"]).on(Method::POST, stream, streaming);
    let embed = |request| perform_by_name(request, |fields, _| tei::embed(fields));
    routes.at(["/embed"]).on(Method::POST, embed, about("Embed texts", "Any").taking("Inputs"));
    let sparse = |request| perform_by_name(request, |fields, _| tei::embed_sparse(fields));
    let weighing = about("Embed texts as sparse vectors", "Any").taking("Inputs");
    routes.at(["/embed_sparse"]).on(Method::POST, sparse, weighing);
    let predict = |request| perform_by_name(request, |fields, _| tei::predict(fields));
    let classifying = about("Classify texts", "Any").taking("Inputs");
    routes.at(["/predict"]).on(Method::POST, predict, classifying);
    routes.at(["/info"]).on(Method::GET, info, about("The model and its limits", "Document"));
}

fn error_body(error: &Error, _: bool) -> Value {
    json!({"error": error.to_string(), "error_type": error_type(error)})
}

async fn root(request: Incoming) -> Result<Outgoing> {
    let service = request.app().registry.default_model().map(|model| model.service());
    match service {
        Ok(Service::Task(_)) => perform_by_name(request, tei::root).await,
        _ => generate_by_name(request, None, tgi::root, error_body).await,
    }
}

/// It has the fields of both servers.
async fn info(request: Incoming) -> Result<Outgoing> {
    let model = request.app().registry.default_model()?;
    let settings = &model.settings;
    let Some(text) = &model.services.info.text else {
        return json_reply(
            json!({"model_id": model.shown_name(), "version": env!("CARGO_PKG_VERSION")}),
        );
    };
    let labels = text.tokenization.labels().iter().enumerate();
    let classes = json!({
        "id2label": labels.clone().map(|(id, label)| (id.to_string(), json!(label))).collect::<Value>(),
        "label2id": labels.map(|(id, label)| (label.as_str(), id)).collect::<Value>(),
    });
    let task = model.task().unwrap_or(Task::TextGeneration);
    let model_type = match task {
        _ if task.needs_generator() => Value::Null,
        Task::Ranking => json!({"reranker": classes}),
        Task::TextClassification => json!({"classifier": classes}),
        _ => json!({"embedding": {"pooling": text.tokenization.pooling()}}),
    };
    let max_input = text.max_length - usize::from(task == Task::TextGeneration);
    json_reply(json!({
        "model_id": model.alias.as_ref().unwrap_or(&model.name),
        "served_model_name": model.shown_name(),
        "model_sha": null,
        "model_pipeline_tag": task.to_string(),
        "model_type": model_type,
        "max_concurrent_requests": settings.max_queue.value,
        "max_input_tokens": max_input,
        "max_input_length": max_input,
        "max_total_tokens": text.max_length,
        "max_batch_requests": settings.max_batch_requests,
        "max_client_batch_size": settings.max_batch_size,
        "router": "berth",
        "version": env!("CARGO_PKG_VERSION"),
    }))
}

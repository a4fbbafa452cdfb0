//! KServe's v2 protocol (the Open Inference Protocol) over REST.

use std::sync::Arc;

use actix_web::http::Method;
use berth_codec::kserve;
use berth_core::{error::Result, format::StreamFormat};
use berth_serve::{Reading, registry::Listing};
use bytes::Bytes;
use serde_json::{Map, json};

use crate::{
    http::{
        Incoming, Outgoing, Protocol, Routes, about, generation_exchange, json_reply, kserve_error,
    },
    v2::{self, JSON_LENGTH, of_model},
};

const PROTOCOL: Protocol = Protocol {
    name: "v2",
    owns: |_, path| path.split('/').nth(1) == Some("v2") && path != "/v2/rerank",
    is_health,
    error_body: kserve_error,
    error_schema: "KServeError",
};

pub fn routes(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    let inference = about("Run a model", "Inference").taking("Inference");
    let inference = inference.with(&["JsonLength", "Adapter"]);
    routes.at(of_model("/infer")).on(Method::POST, infer, inference);
    for (end, is_streamed, about) in [
        ("/generate", false, about("Generate text", "Generated")),
        ("/generate_stream", true, about("Generate text, as it comes", "Events")),
    ] {
        let about = about.taking("Generate").with(&["Adapter"]);
        let handler = move |request| generate(request, is_streamed);
        routes.at(of_model(end)).on(Method::POST, handler, about);
    }
    let readiness = about("A model's readiness", "Health");
    routes.at(of_model("/ready")).on(Method::GET, model_ready, readiness);
    let metadata = about("A model's inputs and outputs", "ModelMetadata");
    routes.at(of_model("")).on(Method::GET, model_metadata, metadata);
    routes.at(["/v2/health/live"]).on(Method::GET, live, about("Liveness", "Health"));
    routes.at(["/v2/health/ready"]).on(Method::GET, ready, about("Readiness", "Health"));
    routes.at(["/v2/models"]).on(Method::GET, models, about("The models' names", "ModelNames"));
    let metadata = about("The server's version and extensions", "ServerMetadata");
    routes.at(["/v2", "/v2/"]).on(Method::GET, server_metadata, metadata);
    let listing = about("Every model in the source, with its state", "Index").taking("Index");
    routes.at(["/v2/repository/index"]).on(Method::POST, index, listing);
    let loading = about("Load a model, or reload it", "Changed");
    routes.at(["/v2/repository/models/{name}/load"]).on(Method::POST, load, loading);
    let unloading = about("Unload a model", "Changed");
    routes.at(["/v2/repository/models/{name}/unload"]).on(Method::POST, unload, unloading);
}

fn is_health(path: &str) -> bool {
    if !path.ends_with("/ready") && !path.ends_with("/live") {
        return false;
    }
    let steps: Vec<&str> = path.split('/').skip(2).collect();
    matches!(
        steps[..],
        ["health", _] | ["models", _, "ready"] | ["models", _, "versions", _, "ready"]
    )
}

async fn server_metadata(_: Incoming) -> Result<Outgoing> {
    json_reply(
        json!({"name": v2::SERVER_NAME, "version": v2::VERSION, "extensions": v2::EXTENSIONS}),
    )
}

async fn live(request: Incoming) -> Result<Outgoing> {
    request.app().health.live()?;
    json_reply(json!({"live": true}))
}

async fn ready(request: Incoming) -> Result<Outgoing> {
    request.app().health.ready()?;
    json_reply(json!({"ready": true}))
}

async fn models(request: Incoming) -> Result<Outgoing> {
    json_reply(json!({"models": request.app().registry.names()}))
}

async fn model_ready(request: Incoming) -> Result<Outgoing> {
    let name = request.name();
    request.app().registry.check_known(&name, request.version())?;
    request.app().health.ready()?;
    json_reply(json!({"name": name, "ready": true}))
}

async fn model_metadata(request: Incoming) -> Result<Outgoing> {
    let name = request.name();
    match v2::metadata(&request.context, &name, request.version()).await {
        // Triton has every model's statistics here.
        Err(_) if name == "stats" => {
            json_reply(json!({"model_stats": v2::triton::statistics(request.app(), None, None)?}))
        }
        metadata => json_reply(json!(metadata?)),
    }
}

async fn infer(request: Incoming) -> Result<Outgoing> {
    let target = request.target(Some(&request.name())).await?;
    let json_length = request.header(JSON_LENGTH).map(String::from);
    v2::infer(request, target, json_length).await
}

async fn generate(mut request: Incoming, is_streamed: bool) -> Result<Outgoing> {
    let target = Arc::new(request.target(Some(&request.name())).await?);
    let own = target.clone();
    let decode = move |body: Bytes| {
        let note_id = |id| own.context.note_body_id(id);
        kserve::generation::generate(&body, is_streamed, &own.parameters, note_id)
    };
    let decoded = request.decode(Reading::Values, decode).await?;
    let exchange = generation_exchange(decoded, StreamFormat::Events, PROTOCOL.error_body);
    target.within_deadline(target.dispatch(exchange)).await
}

async fn index(mut request: Incoming) -> Result<Outgoing> {
    let mut fields = request.fields().await?;
    let only_ready = fields.switch("ready", false)?;
    fields.finish()?;
    let entry = |Listing { name, version, state, reason }| {
        let mut entry = json!({"name": name, "state": state, "reason": reason});
        if let Some(version) = version {
            entry["version"] = version.into();
        }
        entry
    };
    json_reply(request.app().registry.index(only_ready).await?.into_iter().map(entry).collect())
}

async fn load(mut request: Incoming) -> Result<Outgoing> {
    let mut fields = request.fields().await?;
    let parameters: Map<_, _> = fields.take("parameters")?.unwrap_or_default();
    fields.finish()?;
    let name = request.name();
    v2::load(&request.context, &name, parameters.keys().next()).await?;
    json_reply(json!({"name": name, "load": true}))
}

async fn unload(request: Incoming) -> Result<Outgoing> {
    let name = request.name();
    v2::unload(&request.context, &name).await?;
    json_reply(json!({"name": name, "unload": true}))
}

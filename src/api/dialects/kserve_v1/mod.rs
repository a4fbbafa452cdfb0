//! KServe's v1 protocol, which an InferenceService gets when it names none.

mod cloud_events;
mod predict;

use actix_web::http::Method;
use berth_core::{bad_input, error::Result};
use cloud_events::Mode;
use predict::Predict;
use serde_json::json;

use crate::http::{Gzip, Incoming, Outgoing, Protocol, Routes, about, json_reply, kserve_error};

const PROTOCOL: Protocol = Protocol {
    name: "v1",
    owns: |_, path| {
        path.starts_with("/v1/models/") || path.split('/').nth(1).is_none_or(str::is_empty)
    },
    is_health: |path| {
        path == "/"
            || path.strip_prefix("/v1/models/").is_some_and(|name| !name.contains([':', '/']))
    },
    error_body: kserve_error,
    error_schema: "KServeError",
};

pub fn routes(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    let predicting = about("Run a model", "Predictions").taking("Instances").with(&["Adapter"]);
    routes.at(["/v1/models/{name}:predict"]).on(Method::POST, predict, predicting);
    let explaining = about("Always refused: an explainer answers this", "Predictions");
    routes.at(["/v1/models/{name}:explain"]).on(Method::POST, explain, explaining);
    let readiness = about("A model's readiness", "Health");
    routes.at(["/v1/models/{name}", "/openai/v1/models/{name}"]).on(Method::GET, ready, readiness);
    routes.at(["/"]).on(Method::GET, live, about("Liveness", "Status"));
}

async fn live(request: Incoming) -> Result<Outgoing> {
    request.app().health.live()?;
    json_reply(json!({"status": "alive"}))
}

/// OpenAI has the same route, and reads the other fields.
async fn ready(request: Incoming) -> Result<Outgoing> {
    let app = request.app();
    let name = request.name();
    app.registry.check_known(&name, None)?;
    app.health.ready()?;
    json_reply(
        json!({"name": name, "ready": true, "id": name, "object": "model", "created": app.started, "owned_by": "berth"}),
    )
}

async fn explain(_: Incoming) -> Result<Outgoing> {
    Err(bad_input!("explain is not supported; give the InferenceService an explainer"))
}

async fn predict(mut request: Incoming) -> Result<Outgoing> {
    let mut target = request.target(Some(&request.name())).await?;
    let mode = Mode::of(&request);
    let model = target.model.clone();
    let mut gzip = Gzip::Recognised;
    if model.service().reads_bodies() {
        target.envelope = request.envelope(Some("application/json"), None);
        gzip = if mode == Mode::Structured { gzip } else { Gzip::OnlyDeclared };
    }
    let predictions =
        request.answer(target, gzip, move |body| mode.data(body).map(Predict)).await?;
    Ok(mode.reply(predictions, &model.name))
}

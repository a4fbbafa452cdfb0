//! Triton's own routes, and `/invocations` as SageMaker's image of it has that.

use actix_web::http::Method;
use berth_config::Like;
use berth_core::error::Result;
use serde_json::json;

use crate::{
    access::TARGET_MODEL,
    http::{Incoming, Outgoing, Protocol, Routes, about, json_reply, kserve_error},
    v2::{self, JSON_LENGTH, of_model},
};

const BINARY_TYPE: &str = "application/vnd.sagemaker-triton.binary+json;json-header-size=";

const ON_SAGEMAKER: Protocol = Protocol {
    name: "sagemaker",
    owns: |_, path| path == "/invocations",
    is_health: |_| false,
    error_body: kserve_error,
    error_schema: "KServeError",
};

pub fn routes_first(routes: &mut Routes) {
    if routes.like == Some(Like::Triton) {
        routes.claim(ON_SAGEMAKER);
        let inference = about("Run a model", "Inference").taking("Inference");
        routes.at(["/invocations"]).on(Method::POST, invocations, inference);
    }
}

pub fn routes(routes: &mut Routes) {
    routes.at(of_model("/config")).on(Method::GET, config, about("A model's config", "Document"));
    let counts = about("Counts and times", "Document");
    routes.at(of_model("/stats")).on(Method::GET, statistics, counts);
}

async fn config(request: Incoming) -> Result<Outgoing> {
    json_reply(v2::triton::config(&request.context, &request.name(), request.version()).await?)
}

async fn statistics(request: Incoming) -> Result<Outgoing> {
    let all = v2::triton::statistics(request.app(), Some(&request.name()), request.version())?;
    json_reply(json!({"model_stats": all}))
}

/// SageMaker passes on no header of v2's, so the length of the JSON is in the media type.
async fn invocations(request: Incoming) -> Result<Outgoing> {
    let target = request.target(request.header(TARGET_MODEL)).await?;
    let in_type = request.header("content-type").and_then(|given| given.strip_prefix(BINARY_TYPE));
    let json_length = in_type.or(request.header(JSON_LENGTH)).map(String::from);
    let reply = v2::infer(request, target, json_length).await?;
    let length = reply.headers.iter().find(|(name, _)| name == JSON_LENGTH);
    Ok(match length.and_then(|(_, length)| length.to_str().ok()).map(String::from) {
        Some(length) => reply.header("content-type", [BINARY_TYPE, &length].concat()),
        None => reply,
    })
}

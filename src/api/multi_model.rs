//! SageMaker's multi-model endpoints. `sagemaker.rs` has the route that invokes a model.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, http::Method, web};
use serde_json::{Value, json};

use super::{
    Shared,
    call::Call,
    exchange, name_in_path, page,
    routes::{Routes, about},
};
use crate::{
    error::Result,
    registry::{Model, access},
};

pub fn routes(routes: &mut Routes) {
    routes
        .at(["/models"])
        .on(Method::POST, load, about("Load a model", "Status").taking("LoadModel"))
        .on(Method::GET, list, about("The loaded models", "Models").with(&["PageToken", "Limit"]));
    routes
        .at(["/models/{name}"])
        .on(Method::GET, describe, about("Where a model came from", "Model"))
        .on(Method::DELETE, unload, about("Unload a model, and free its memory", "Status"));
}

fn entry(model: &Model) -> Value {
    json!({"modelName": model.name, "modelUrl": model.url()})
}

fn status(name: &str, done: &str) -> HttpResponse {
    HttpResponse::Ok().json(json!({"status": format!("Model {name} {done}")}))
}

async fn load(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    access::may_manage_models(&state.settings)?;
    let mut fields = exchange::fields(&state, &call, &http, payload).await?;
    let (name, url) = (fields.text("model_name")?, fields.text("url")?);
    fields.finish()?;
    let url = access::confine_model_source(&url, &state.settings)?;
    exchange::until_stopped(&state, state.registry.add(&name, url)).await?;
    Ok(status(&name, "loaded"))
}

async fn list(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    page(&http, "models", |after, limit| {
        state
            .registry
            .page(after, limit)
            .iter()
            .map(|model| (model.name.clone(), entry(model)))
            .collect()
    })
}

async fn describe(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(entry(&*state.registry.get(&name_in_path(&http), None)?)))
}

async fn unload(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    access::may_manage_models(&state.settings)?;
    let name = name_in_path(&http);
    exchange::until_stopped(&state, state.registry.unload(&name)).await?;
    Ok(status(&name, "unloaded"))
}

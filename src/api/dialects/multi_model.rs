//! SageMaker's multi-model endpoints. The route that invokes a model is with `/invocations`.

use actix_web::http::Method;
use berth_core::error::Result;
use berth_serve::registry::{Model, access};
use serde_json::{Value, json};

use crate::http::{Incoming, Outgoing, Routes, about, json_reply};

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

async fn load(mut request: Incoming) -> Result<Outgoing> {
    access::may_manage_models(&request.app().settings)?;
    let mut fields = request.fields().await?;
    let name = fields.text("model_name")?;
    let url = fields.text("url")?;
    fields.finish()?;
    let url = access::confine_model_source(&url, &request.app().settings)?;
    request.context.until_stopped(request.app().registry.add(&name, url)).await?;
    json_reply(json!({"status": format!("Model {name} loaded")}))
}

async fn list(request: Incoming) -> Result<Outgoing> {
    json_reply(request.page("models", |after, limit| {
        let models = request.app().registry.page(after, limit);
        models.iter().map(|model| (model.name.clone(), entry(model))).collect()
    })?)
}

async fn describe(request: Incoming) -> Result<Outgoing> {
    json_reply(entry(&*request.app().registry.get(&request.name(), None)?))
}

async fn unload(request: Incoming) -> Result<Outgoing> {
    access::may_manage_models(&request.app().settings)?;
    let name = request.name();
    request.context.until_stopped(request.app().registry.unload(&name)).await?;
    json_reply(json!({"status": format!("Model {name} unloaded")}))
}

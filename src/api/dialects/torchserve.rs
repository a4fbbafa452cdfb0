//! TorchServe's management API, which has a port of its own.

use std::sync::Arc;

use actix_web::http::Method;
use berth_codec::Fields;
use berth_config::torchserve::of_registration;
use berth_core::{bad_input, bail, error::Result};
use berth_serve::registry::{Model, access};
use serde_json::{Value, json};

use crate::http::{Incoming, Outgoing, Routes, about, json_reply};

pub fn routes(routes: &mut Routes) {
    let change = about("Change a model", "Status");
    routes.at(["/models"]).on(Method::GET, list, about("The models", "Models")).on(
        Method::POST,
        register,
        change,
    );
    routes
        .at(["/models/{name}", "/models/{name}/{version}"])
        .on(Method::GET, describe, about("A model's versions and workers", "Any"))
        .on(Method::PUT, scale, change)
        .on(Method::DELETE, unregister, change);
    routes.at(["/models/{name}/{version}/set-default"]).on(Method::PUT, set_default, change);
}

fn status(text: String) -> Result<Outgoing> {
    json_reply(json!({"status": text}))
}

fn url_of(model: &Model, request: &Incoming) -> String {
    let url = model.url();
    let store = access::in_store("", &request.app().settings);
    url.strip_prefix(&store).unwrap_or(&url).to_owned()
}

fn version_of(model: &Model) -> &str {
    model.version.as_deref().unwrap_or("1.0")
}

async fn list(request: Incoming) -> Result<Outgoing> {
    json_reply(request.page("models", |after, limit| {
        let entry = |model: Arc<Model>| {
            (
                model.name.clone(),
                json!({"modelName": model.name, "modelUrl": url_of(&model, &request)}),
            )
        };
        request.app().registry.page(after, limit).into_iter().map(entry).collect()
    })?)
}

async fn describe(request: Incoming) -> Result<Outgoing> {
    let registry = &request.app().registry;
    let version = request.version().filter(|version| *version != "all");
    let model = registry.get(&request.name(), version)?;
    let is_all = request.version() == Some("all");
    let models = if is_all { registry.versions_of(&model.name) } else { vec![model] };
    let entry = |model: &Arc<Model>| {
        let settings = &model.settings;
        let is_ready = registry.check_known(&model.name, model.version.as_deref()).is_ok();
        let worker = |index: usize| {
            let status = if is_ready { "READY" } else { "UNLOADING" };
            json!({"id": index.to_string(), "status": status, "gpu": !model.placement.is_on_cpu()})
        };
        let workers = model.shares.len();
        let pending = model.metrics.queue_depth.get().max(0) as usize;
        let room = settings.max_queue.value.saturating_sub(pending);
        json!({
            "modelName": model.name,
            "modelVersion": version_of(model),
            "modelUrl": url_of(model, &request),
            "runtime": "python",
            "minWorkers": workers,
            "maxWorkers": workers,
            "batchSize": settings.max_batch_requests.unwrap_or(1),
            "maxBatchDelay": settings.max_batch_delay.as_millis() as u64,
            "responseTimeout": settings.python.timeout.value.as_secs(),
            "defaultVersion": registry.get(&model.name, None).is_ok_and(|usual| Arc::ptr_eq(&usual, model)),
            "workers": (0..workers).map(worker).collect::<Value>(),
            "jobQueueStatus": {"remainingCapacity": room, "pendingRequests": pending},
        })
    };
    json_reply(models.iter().map(entry).collect())
}

/// The query's, or those of a JSON body, whose names have capitals in place of underscores.
async fn parameters(request: &mut Incoming) -> Result<impl Fn(&str) -> Option<String> + use<>> {
    access::may_manage_models(&request.app().settings)?;
    let fields = Fields::into_map(request.fields().await?);
    Ok(move |name: &str| {
        let is_named =
            |key: &str| key.replace('_', "").eq_ignore_ascii_case(&name.replace('_', ""));
        let (_, value) = fields.iter().find(|(key, _)| is_named(key))?;
        Some(value.as_str().map_or_else(|| value.to_string(), String::from))
    })
}

/// It ends once the model can answer, whatever `synchronous` says.
async fn register(mut request: Incoming) -> Result<Outgoing> {
    let parameter = parameters(&mut request).await?;
    if parameter("handler").is_some() {
        bail!("handler is not supported; name it in the archive's manifest");
    }
    let settings = &request.app().settings;
    let url = parameter("url").ok_or_else(|| bad_input!("url is missing"))?;
    let url = access::confine_model_source(&access::in_store(&url, settings), settings)?;
    let registering = request.app().registry.add_version(
        url,
        parameter("model_name"),
        of_registration(&parameter),
    );
    let model = request.context.until_stopped(registering).await?;
    let version = version_of(&model);
    let workers = model.shares.len();
    status(format!(
        "Model \"{}\" Version: {version} registered with {workers} initial workers",
        model.name
    ))
}

async fn scale(mut request: Incoming) -> Result<Outgoing> {
    let parameter = parameters(&mut request).await?;
    let registry = &request.app().registry;
    let name = request.name();
    let workers = parameter("min_worker").unwrap_or("1".into());
    if !workers.parse::<u16>().is_ok_and(|count| count > 0) {
        bail!("min_worker is a whole number above zero; unregister a model to free its workers");
    }
    let given = of_registration(|name| (name == "min_worker").then(|| workers.clone()));
    // One copy of a native model serves every request.
    if registry.get(&name, request.version())?.services.raw.is_some() {
        request
            .context
            .until_stopped(registry.reconfigure(&name, request.version(), given))
            .await?;
    }
    let workers = registry.get(&name, request.version())?.shares.len();
    status(format!("Workers scaled to {workers} for model: {name}"))
}

async fn set_default(request: Incoming) -> Result<Outgoing> {
    access::may_manage_models(&request.app().settings)?;
    let name = request.name();
    let version = request.version().unwrap_or_default();
    request.app().registry.set_default(&name, version)?;
    status(format!("Default version successfully updated for model \"{name}\" to \"{version}\""))
}

async fn unregister(request: Incoming) -> Result<Outgoing> {
    access::may_manage_models(&request.app().settings)?;
    let name = request.name();
    request
        .context
        .until_stopped(request.app().registry.remove_version(&name, request.version()))
        .await?;
    status(format!("Model \"{name}\" unregistered"))
}

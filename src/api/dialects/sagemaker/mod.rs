//! SageMaker's contract: `/ping`, `/invocations` and `/execution-parameters`.

mod invocation;
mod records;
mod sessions;
mod tasks;
mod tensors;
mod text;
mod translation;

use std::{ops::ControlFlow, sync::Arc};

use actix_web::http::{Method, header::HeaderName};
use berth_codec::media::{self, Accept};
use berth_core::error::{Error, Result};
use berth_serve::{dispatch::Target, registry::Service};
use invocation::Invocation;
use serde_json::json;

use crate::{
    access::TARGET_MODEL,
    http::{Gzip, Incoming, Outgoing, Protocol, Routes, about, json_reply, pass_on, usual_error},
};

const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";
/// The first steps of its paths, with those of multi-model endpoints and of adapters.
const PATH_ROOTS: [&str; 6] =
    ["invocations", "execution-parameters", "ping", "adapters", "models", "predictions"];

const PROTOCOL: Protocol = Protocol {
    name: "sagemaker",
    owns: |_, path| path.split('/').nth(1).is_some_and(|first| PATH_ROOTS.contains(&first)),
    is_health: |path| path == "/ping",
    error_body: usual_error,
    error_schema: "SageMakerError",
};

pub fn routes(routes: &mut Routes) {
    routes.claim(PROTOCOL);
    let invocation = about("Run a model", "Invocation").taking("Invocation");
    let invocation = invocation.with(&["TargetModel", "AdapterHeader", "Adapter"]);
    routes.at(["/invocations"]).on(Method::POST, invocations, invocation);
    // TorchServe's examples use `curl -T`, which sends PUT.
    routes
        .at(["/predictions/{name}", "/predictions/{name}/{version}"])
        .on(Method::POST, invocations, invocation)
        .on(Method::PUT, invocations, invocation);
    routes.at(["/models/{name}/invoke"]).on(Method::POST, invoke, invocation);
    let sizes = about("Sizes for a batch transform job", "ExecutionParameters");
    routes.at(["/execution-parameters"]).on(Method::GET, execution_parameters, sizes);
    let resource = routes.at(["/ping"]);
    for method in [Method::GET, Method::HEAD, Method::POST] {
        resource.on(method, ping, about("Readiness", "Status"));
    }
}

async fn ping(request: Incoming) -> Result<Outgoing> {
    request.app().health.ready()?;
    match Box::pin(Target::ping_hooks(&request.context)).await? {
        Some(reply) => pass_on(reply, request.context),
        None => json_reply(json!({"status": "Healthy"})),
    }
}

/// Sizes that let a batch transform job's requests finish in time.
async fn execution_parameters(request: Incoming) -> Result<Outgoing> {
    let settings = &request.app().settings;
    let is_text = request.app().registry.all().iter().any(|model| !model.takes_tensors());
    let concurrency = if is_text { 1 } else { 2 * settings.threads as u64 };
    let payload: u64 = if is_text { 1 } else { 6 };
    let payload = payload.min(settings.max_request_size.value.0 >> 20);
    let speed = match Target::default_model(request.context.clone()) {
        Ok(target) => Box::pin(Arc::new(target).speed()).await,
        Err(_) => None,
    };
    let (concurrency, strategy, payload) = settings.platform.job.offer(payload, concurrency, speed);
    json_reply(
        json!({"MaxConcurrentTransforms": concurrency, "BatchStrategy": strategy, "MaxPayloadInMB": payload}),
    )
}

async fn invocations(mut request: Incoming) -> Result<Outgoing> {
    let mut name = request.in_path("name").or(request.header(TARGET_MODEL).map(String::from));
    if name.is_none() && !request.app().registry.has_default() {
        name = Box::pin(request.peek()).await?.model;
    }
    let target = request.target(name.as_deref()).await?;
    answer(request, target).await
}

/// SageMaker loads the model on a 404, so nothing else may answer to its name.
async fn invoke(request: Incoming) -> Result<Outgoing> {
    let model = request.app().registry.get(&request.name(), None)?;
    let target = request.with_adapter(Target::new(request.context.clone(), model))?;
    answer(request, target).await
}

async fn answer(mut request: Incoming, mut target: Target) -> Result<Outgoing> {
    let mut session = None;
    if request.header(sessions::SESSION_ID).is_some() {
        match Box::pin(sessions::enter(&mut request)).await? {
            ControlFlow::Break(reply) => return Ok(reply),
            ControlFlow::Continue(open) => session = Some(open),
        }
    }
    // Streaming and asynchronous calls send these two under other names.
    let header =
        |platforms, usual| request.header(platforms).or(request.header(usual)).map(str::to_owned);
    let content_type = header("x-amzn-sagemaker-content-type", "content-type");
    let accept = header("x-amzn-sagemaker-accept", "accept");
    let service = target.model.service();
    let mut gzip = Gzip::Recognised;
    if service.reads_bodies() || target.model.may_have_hooks() {
        target.envelope = request.envelope(content_type.as_deref(), accept.as_deref());
        target.envelope.session = session;
    }
    if service.reads_bodies() {
        // It may be a gzip file that the handler wants as it is.
        gzip = Gzip::OnlyDeclared;
    }
    if let Service::Task(_) = service {
        target.read_parameters(request.query());
    }
    let media = media::content_type(content_type.as_deref());
    let as_records = |media| Some((records::format_of(&target, media)?, media.has_header));
    let mut reply = match media.as_ref().ok().and_then(as_records) {
        Some(format) => Box::pin(records::answer(&mut request, target, format, accept)).await?,
        None => {
            // The caller need not send a body that its headers rule out.
            if service == Service::Infer {
                media.as_ref().map_err(Error::clone)?;
                Accept::parse(accept.as_deref())?;
            }
            let invocation = |body| Ok(Invocation { body, content_type, media, accept });
            request.answer(target, gzip, invocation).await?
        }
    };
    if let Some(attributes) = request.http.headers().get(CUSTOM_ATTRIBUTES) {
        // A handler's own comes later, and so wins.
        reply.headers.insert(0, (HeaderName::from_static(CUSTOM_ATTRIBUTES), attributes.clone()));
    }
    Ok(reply)
}

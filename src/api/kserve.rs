//! KServe's v2 protocol (the Open Inference Protocol) over REST.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, http::Method, web};
use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::{
    JSON_LENGTH, Shared, State,
    call::Call,
    exchange, header, name_in_path,
    routes::{Routes, about},
    target::Target,
    v2, with_body,
};
use crate::{
    codec::{Whole, generation::oip},
    config::StreamFormat,
    error::{Error, Result},
    registry::{Listing, Resolved},
};

pub fn routes(routes: &mut Routes) {
    let of_model = |end| {
        [
            format!("/v2/models/{{name}}{end}"),
            format!("/v2/models/{{name}}/versions/{{version}}{end}"),
        ]
    };
    let inference = about("Run a model", "Inference").taking("Inference");
    routes.at(of_model("/infer")).on(
        Method::POST,
        infer,
        inference.with(&["JsonLength", "Adapter"]),
    );
    for (end, is_streamed, about) in [
        ("/generate", false, about("Generate text", "Generated")),
        ("/generate_stream", true, about("Generate text, as it comes", "Events")),
    ] {
        let handler =
            move |state, call, http, payload| generate(state, call, http, payload, is_streamed);
        routes.at(of_model(end)).on(
            Method::POST,
            handler,
            about.taking("Generate").with(&["Adapter"]),
        );
    }
    routes.at(of_model("/ready")).on(
        Method::GET,
        model_ready,
        about("A model's readiness", "Health"),
    );
    routes.at(of_model("")).on(
        Method::GET,
        model_metadata,
        about("A model's inputs and outputs", "ModelMetadata"),
    );
    routes.at(["/v2/health/live"]).on(Method::GET, live, about("Liveness", "Health"));
    routes.at(["/v2/health/ready"]).on(Method::GET, ready, about("Readiness", "Health"));
    routes.at(["/v2/models"]).on(Method::GET, models, about("The models' names", "ModelNames"));
    routes.at(["/v2", "/v2/"]).on(
        Method::GET,
        server_metadata,
        about("The server's version and extensions", "ServerMetadata"),
    );
    routes.at(["/v2/repository/index"]).on(
        Method::POST,
        index,
        about("Every model in the source, with its state", "Index").taking("Index"),
    );
    routes.at(["/v2/repository/models/{name}/load"]).on(
        Method::POST,
        load,
        about("Load a model, or reload it", "Changed"),
    );
    routes.at(["/v2/repository/models/{name}/unload"]).on(
        Method::POST,
        unload,
        about("Unload a model", "Changed"),
    );
}

pub fn is_health(path: &str) -> bool {
    if !path.ends_with("/ready") && !path.ends_with("/live") {
        return false;
    }
    let steps: Vec<&str> = path.split('/').skip(2).collect();
    matches!(
        steps[..],
        ["health", _] | ["models", _, "ready"] | ["models", _, "versions", _, "ready"]
    )
}

fn ok(body: Value) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(body))
}

async fn server_metadata() -> Result<HttpResponse> {
    ok(json!({"name": v2::SERVER_NAME, "version": v2::VERSION, "extensions": v2::EXTENSIONS}))
}

async fn live(state: Shared) -> Result<HttpResponse> {
    state.health.live()?;
    ok(json!({"live": true}))
}

async fn ready(state: Shared) -> Result<HttpResponse> {
    state.health.ready()?;
    ok(json!({"ready": true}))
}

async fn models(state: Shared) -> Result<HttpResponse> {
    ok(json!({"models": state.registry.names()}))
}

async fn model_in_path(state: &State, call: &Call, http: &HttpRequest) -> Result<Resolved> {
    exchange::resolve(state, call, &name_in_path(http), http.match_info().get("version")).await
}

async fn model_ready(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let name = name_in_path(&http);
    state.registry.check_known(&name, http.match_info().get("version"))?;
    state.health.ready()?;
    ok(json!({"name": name, "ready": true}))
}

async fn model_metadata(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
) -> Result<HttpResponse> {
    let found = model_in_path(&state, &call, &http).await?;
    Ok(HttpResponse::Ok().json(v2::metadata(&state, &call, found).await?))
}

async fn infer(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let found = model_in_path(&state, &call, &http).await?;
    let json_length = header(&http, JSON_LENGTH).map(str::parse).transpose();
    let json_length = json_length
        .map_err(|_| Error::bad_input("Inference-Header-Content-Length must be a number of bytes"));
    let Whole { body, json_length } =
        v2::infer(&state, &call, found, (&http, payload), json_length).await?;
    Ok(with_body(HttpResponse::Ok(), body, json_length))
}

async fn generate(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
    is_streamed: bool,
) -> Result<HttpResponse> {
    let (found, call) = (model_in_path(&state, &call, &http).await?, call.into_inner());
    let target = Target::new(state.clone(), call.clone(), found);
    let decode =
        move |body: Bytes| oip::generate(&body, is_streamed, |id| _ = call.body_id.set(id));
    let mut exchange = exchange::decode(&state, &target.call, (&http, payload), decode).await?;
    target.address(&mut exchange, None)?;
    target.answer(exchange, StreamFormat::Events).await
}

async fn index(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let mut fields = exchange::fields(&state, &call, &http, payload).await?;
    let only_ready = fields.switch("ready", false)?;
    fields.finish()?;
    let entry = |Listing { name, version, state, reason }| {
        let mut entry = json!({"name": name, "state": state, "reason": reason});
        version.into_iter().for_each(|version| entry["version"] = version.into());
        entry
    };
    ok(state.registry.index(only_ready).await?.into_iter().map(entry).collect())
}

async fn load(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (mut fields, name) =
        (exchange::fields(&state, &call, &http, payload).await?, name_in_path(&http));
    let parameters: Map<_, _> = fields.take("parameters")?.unwrap_or_default();
    fields.finish()?;
    v2::load(&state, &name, parameters.keys()).await?;
    ok(json!({"name": name, "load": true}))
}

async fn unload(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let name = name_in_path(&http);
    v2::unload(&state, &name).await?;
    ok(json!({"name": name, "unload": true}))
}

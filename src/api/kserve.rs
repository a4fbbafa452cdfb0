//! KServe's v2 protocol (the Open Inference Protocol) over REST.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Shared, State,
    call::Call,
    exchange::{self, Dialect},
    header, route,
};
use crate::{
    codec::{Encoded, v2},
    error::{Error, Result},
    registry::Model,
    servable::{Request, Response},
    tensor::TensorSpec,
};

const JSON_LENGTH: &str = "inference-header-content-length";

pub fn routes(config: &mut web::ServiceConfig) {
    let of_model = |end| {
        route([
            &format!("/v2/models/{{name}}{end}"),
            &format!("/v2/models/{{name}}/versions/{{version}}{end}"),
        ])
    };
    config
        .service(of_model("/infer").post(infer))
        .service(of_model("/ready").get(model_ready))
        .service(of_model("").get(model_metadata))
        .service(route(["/v2/health/live"]).get(live))
        .service(route(["/v2/health/ready"]).get(ready))
        .service(route(["/v2/models"]).get(models))
        .service(route(["/v2", "/v2/"]).get(server_metadata));
}

pub fn owns(path: &str) -> bool {
    path == "/v2" || path.starts_with("/v2/")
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

pub fn error_body(error: &Error) -> Value {
    json!({"error": error.message})
}

fn ok(body: Value) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(body))
}

async fn server_metadata() -> Result<HttpResponse> {
    ok(
        json!({"name": "berth", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data"]}),
    )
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
    ok(json!({"models": state.registry.names().collect::<Vec<_>>()}))
}

fn model_in_path<'a>(state: &'a State, http: &HttpRequest) -> Result<&'a Arc<Model>> {
    state.registry.get(http.match_info().query("name"), http.match_info().get("version"))
}

async fn model_ready(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let model = model_in_path(&state, &http)?;
    state.health.ready()?;
    ok(json!({"name": model.name, "ready": true}))
}

async fn model_metadata(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let model = model_in_path(&state, &http)?;
    let description = model.servable.describe();
    let tensors = |specs: &[TensorSpec]| -> Value {
        specs.iter().map(|spec| json!({"name": spec.name, "datatype": spec.datatype.name(), "shape": spec.shape})).collect()
    };
    ok(json!({
        "name": model.name,
        "versions": state.registry.versions(&model.name),
        "platform": description.platform,
        "inputs": tensors(&description.inputs),
        "outputs": tensors(&description.outputs),
    }))
}

async fn infer(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let model = model_in_path(&state, &http)?;
    let json_length = header(&http, JSON_LENGTH).map(str::parse).transpose();
    let dialect = json_length
        .map(|json_length| Inference { json_length })
        .map_err(|_| Error::bad_input("Inference-Header-Content-Length must be a number of bytes"));
    let (body, json_length) =
        exchange::run(&state, model, call.into_inner(), &http, payload, dialect).await?;
    let mut response = HttpResponse::Ok();
    match json_length {
        Some(length) => {
            response.content_type("application/octet-stream").insert_header((JSON_LENGTH, length))
        }
        None => response.content_type("application/json"),
    };
    Ok(response.body(body))
}

struct Inference {
    json_length: Option<usize>,
}

impl Dialect for Inference {
    type Plan = v2::Wanted;
    type Heading = Option<usize>;

    fn is_raw(&self) -> bool {
        self.json_length == Some(0)
    }

    fn decode(self, body: Bytes, model: &Model, call: &Call) -> Result<(Request, v2::Wanted)> {
        let decoded = if self.is_raw() {
            let description = model.servable.describe();
            v2::decode_raw(body, if description.inputs_known { &description.inputs } else { &[] })?
        } else {
            v2::decode(&body, self.json_length, |id| _ = call.body_id.set(id))?
        };
        exchange::refuse_adapter(decoded.adapter.as_deref())?;
        Ok((decoded.request, decoded.wanted))
    }

    fn encode(
        wanted: v2::Wanted,
        response: &Response,
        model: &Model,
        call: &Call,
    ) -> Result<(Encoded, Option<usize>)> {
        let id = call.body_id.get().unwrap_or(&call.id);
        v2::encode(
            &v2::Heading { model_name: &model.name, model_version: model.version.as_deref(), id },
            response,
            &wanted,
        )
    }
}

//! KServe's v2 protocol (the Open Inference Protocol) over REST.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    JSON_LENGTH, Shared, State,
    call::Call,
    errors::ErrorShape,
    exchange::{self, Dialect},
    generation::{self, Target},
    header, route, with_body,
};
use crate::{
    codec::{
        Encoded,
        generation::{Exchange, oip},
        v2,
    },
    config::{Models, StreamFormat},
    error::{Error, Result},
    registry::Model,
    servable::{Request, Response},
    tensor::TensorSpec,
};

pub fn routes(config: &mut web::ServiceConfig) {
    let of_model = |end| {
        route([
            &format!("/v2/models/{{name}}{end}"),
            &format!("/v2/models/{{name}}/versions/{{version}}{end}"),
        ])
    };
    config
        .service(of_model("/infer").post(infer))
        .service(of_model("/generate").post(async |state, call, http, payload| {
            generate(state, call, http, payload, false).await
        }))
        .service(of_model("/generate_stream").post(async |state, call, http, payload| {
            generate(state, call, http, payload, true).await
        }))
        .service(of_model("/ready").get(model_ready))
        .service(of_model("").get(model_metadata))
        .service(route(["/v2/health/live"]).get(live))
        .service(route(["/v2/health/ready"]).get(ready))
        .service(route(["/v2/models"]).get(models))
        .service(route(["/v2", "/v2/"]).get(server_metadata));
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
    ok(
        json!({"name": "berth", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data", "generate"]}),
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

/// The model, and the adapter if the path names one.
async fn model_in_path<'a>(
    state: &'a State,
    call: &Call,
    http: &HttpRequest,
) -> Result<(&'a Arc<Model>, Option<String>)> {
    exchange::resolve(
        state,
        call,
        http.match_info().query("name"),
        http.match_info().get("version"),
    )
    .await
}

async fn model_ready(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let name = http.match_info().query("name");
    state.registry.check_known(name, http.match_info().get("version"))?;
    state.health.ready()?;
    ok(json!({"name": name, "ready": true}))
}

async fn model_metadata(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
) -> Result<HttpResponse> {
    let (model, adapter) = model_in_path(&state, &call, &http).await?;
    let description = model.servable.describe();
    let tensors = |specs: &[TensorSpec], text: &str| -> Value {
        match model.kind {
            Models::Text => json!([{"name": text, "datatype": "BYTES", "shape": [-1]}]),
            _ => specs.iter().map(|spec| json!({"name": spec.name, "datatype": spec.datatype.name(), "shape": spec.shape})).collect(),
        }
    };
    ok(json!({
        "name": adapter.as_ref().unwrap_or(&model.name),
        "versions": state.registry.versions(&model.name),
        "platform": description.platform,
        "inputs": tensors(&description.inputs, oip::INPUT),
        "outputs": tensors(&description.outputs, oip::OUTPUT),
    }))
}

async fn infer(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (found, call) = (model_in_path(&state, &call, &http).await?, call.into_inner());
    let json_length = header(&http, JSON_LENGTH).map(str::parse).transpose();
    let json_length = json_length
        .map_err(|_| Error::bad_input("Inference-Header-Content-Length must be a number of bytes"));
    if found.0.kind == Models::Text {
        let target = Target::new(state.clone(), call.clone(), &http, found, ErrorShape::V2)?;
        let decode = move |body| oip::infer(&body, json_length?, |id| _ = call.body_id.set(id));
        return answer_with_text(target, &http, payload, decode).await;
    }
    let dialect = json_length.map(|json_length| Inference { json_length });
    let (body, json_length) = exchange::run(&state, found.0, call, &http, payload, dialect).await?;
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
    let target = Target::new(state.clone(), call.clone(), &http, found, ErrorShape::V2)?;
    let decode =
        move |body: Bytes| oip::generate(&body, is_streamed, |id| _ = call.body_id.set(id));
    answer_with_text(target, &http, payload, decode).await
}

async fn answer_with_text(
    target: Target,
    http: &HttpRequest,
    payload: web::Payload,
    decode: impl FnOnce(Bytes) -> Result<Exchange> + Send + 'static,
) -> Result<HttpResponse> {
    let mut exchange =
        generation::decode(&target.state, &target.call, http, payload, decode).await?;
    target.choose_adapters(&mut exchange, None)?;
    target.answer(exchange, StreamFormat::Events).await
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

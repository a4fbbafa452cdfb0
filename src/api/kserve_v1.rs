//! KServe's v1 protocol, which an InferenceService gets when it names none.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, http::Method, web};
use bytes::Bytes;
use serde_json::json;

use super::{
    Shared,
    call::Call,
    cloud_events::Mode,
    exchange::{self, Dialect},
    name_in_path,
    routes::{Routes, about},
    target::Target,
};
use crate::{
    codec::{
        self, CsvHeader, Encoded, Format,
        generation::oip,
        tasks::{self, images},
    },
    config::Models,
    error::{Error, Result},
    registry::Model,
    servable::{Request, Response},
    task::Task,
};

pub fn routes(routes: &mut Routes) {
    routes.at(["/v1/models/{name}:predict"]).on(
        Method::POST,
        predict,
        about("Run a model", "Predictions").taking("Instances").with(&["Adapter"]),
    );
    routes.at(["/v1/models/{name}:explain"]).on(
        Method::POST,
        explain,
        about("Always refused: an explainer answers this", "Predictions"),
    );
    routes.at(["/v1/models/{name}", "/openai/v1/models/{name}"]).on(
        Method::GET,
        ready,
        about("A model's readiness", "Health"),
    );
    routes.at(["/"]).on(Method::GET, live, about("Liveness", "Status"));
}

pub fn is_health(path: &str) -> bool {
    path == "/" || path.strip_prefix("/v1/models/").is_some_and(|name| !name.contains([':', '/']))
}

async fn live(state: Shared) -> Result<HttpResponse> {
    state.health.live()?;
    Ok(HttpResponse::Ok().json(json!({"status": "alive"})))
}

/// OpenAI has the same route, and reads the other fields.
async fn ready(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let name = name_in_path(&http);
    state.registry.check_known(&name, None)?;
    state.health.ready()?;
    Ok(HttpResponse::Ok().json(json!({"name": name, "ready": true, "id": name, "object": "model", "created": state.started, "owned_by": "berth"})))
}

async fn explain() -> Result<HttpResponse> {
    Err(Error::bad_input("explain is not supported; give the InferenceService an explainer"))
}

async fn predict(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (found, call) =
        (exchange::resolve(&state, &call, &name_in_path(&http), None).await?, call.into_inner());
    let (mut target, mode) = (Target::new(state.clone(), call.clone(), found), Mode::of(&http));
    if target.model.kind.reads_bodies() {
        target.pass_on(&http, [Some("application/json"), None]);
    }
    let (model, body) = (&target.model, mode.data(&state, &call, &http, payload).await?);
    let predictions = match target.task().map(Task::takes_images) {
        Some(takes_images) => {
            let question = move |body: &Bytes| !takes_images || images::are_in_json(body);
            match exchange::look(&state, &call, body, question).await? {
                (true, body) => {
                    let decode = move |body: Bytes| tasks::kserve::predict(&body, takes_images);
                    let exchange = exchange::decode(&state, &call, body, decode).await?;
                    target.within_deadline(target.perform(exchange, None)).await?.body
                }
                (false, tensors) => {
                    exchange::run(&state, model, call, tensors, Ok(Prediction)).await?.0
                }
            }
        }
        None if model.kind.reads_bodies() => target.host_v1(body).await?,
        None if model.kind == Models::Decoder => {
            let mut exchange =
                exchange::decode(&state, &call, body, |body| oip::predict(&body)).await?;
            target.address(&mut exchange, None)?;
            target.within_deadline(target.whole(exchange)).await?.body
        }
        None => exchange::run(&state, model, call, body, Ok(Prediction)).await?.0,
    };
    Ok(mode.reply(predictions, &model.name))
}

struct Prediction;

impl Dialect for Prediction {
    type Plan = ();
    type Heading = ();

    fn decode(self, body: Bytes, model: &Model, _: &Call) -> Result<(Request, ())> {
        let decoded =
            codec::decode_for(&*model.servable, Format::Json, &body, CsvHeader::default())?;
        exchange::refuse_adapter(decoded.options.adapter.as_deref())?;
        Ok((decoded.request, ()))
    }

    fn encode((): (), response: &Response, _: &Model, _: &Call) -> Result<(Encoded, ())> {
        Ok((codec::predictions(response), ()))
    }
}

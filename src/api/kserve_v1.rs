//! KServe's v1 protocol, which an InferenceService gets when it names none.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use serde_json::json;

use super::{
    Shared,
    call::Call,
    errors::ErrorShape,
    exchange::{self, Dialect},
    generation::{self, Target},
    header, route, with_body,
};
use crate::{
    codec::{self, CsvHeader, Encoded, Format, Hints, generation::oip},
    config::{Models, StreamFormat},
    error::{Error, Kind, Result},
    registry::Model,
    servable::{Request, Response},
};

pub fn routes(config: &mut web::ServiceConfig) {
    config
        .service(route(["/v1/models/{name}:predict"]).post(predict))
        .service(route(["/v1/models/{name}:explain"]).post(explain))
        .service(route(["/v1/models/{name}", "/openai/v1/models/{name}"]).get(ready))
        .service(route(["/"]).get(live));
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
    let name = http.match_info().query("name");
    state.registry.check_known(name, None)?;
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
    let (found, call) = (
        exchange::resolve(&state, &call, http.match_info().query("name"), None).await?,
        call.into_inner(),
    );
    if header(&http, "content-type").is_some_and(|given| given.contains("cloudevents")) {
        return Err(Error::new(
            Kind::UnsupportedMedia,
            "structured CloudEvents are not supported; send application/json",
        ));
    }
    if found.0.kind == Models::Text {
        let target = Target::new(state.clone(), call.clone(), &http, found, ErrorShape::V1)?;
        let mut exchange =
            generation::decode(&state, &call, &http, payload, |body| oip::predict(&body)).await?;
        target.choose_adapters(&mut exchange, None)?;
        return target.answer(exchange, StreamFormat::Events).await;
    }
    let (body, ()) = exchange::run(&state, found.0, call, &http, payload, Ok(Prediction)).await?;
    Ok(with_body(HttpResponse::Ok(), body, None))
}

struct Prediction;

impl Dialect for Prediction {
    type Plan = ();
    type Heading = ();

    fn decode(self, body: Bytes, model: &Model, _: &Call) -> Result<(Request, ())> {
        let datatype_of = &|name: &str, position| model.servable.datatype_of(name, position);
        let decoded = codec::decode(
            Format::Json,
            &body,
            Hints { datatype_of, csv_header: CsvHeader::default() },
        )?;
        exchange::refuse_adapter(decoded.options.adapter.as_deref())?;
        Ok((decoded.request, ()))
    }

    fn encode((): (), response: &Response, _: &Model, _: &Call) -> Result<(Encoded, ())> {
        Ok((codec::predictions(response), ()))
    }
}

//! SageMaker's contract: `/ping`, `/invocations` and `/execution-parameters`.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, http::header::HeaderName, web};
use bytes::Bytes;
use serde_json::json;

use super::{
    Shared,
    call::Call,
    errors::ErrorShape,
    exchange::{self, Dialect},
    generation::Target,
    header,
    media::{self, Accept, ContentType},
    records::{self, Job},
    route, sagemaker_text,
};
use crate::{
    codec::{self, CsvHeader, Encoded, Format, Framing, Hints},
    config::Models,
    error::{Error, Result},
    registry::{Model, Registry},
    servable::{Form, Request, Response},
};

pub const INFERENCE_ID: &str = "x-amzn-sagemaker-inference-id";
const TARGET_MODEL: &str = "x-amzn-sagemaker-target-model";
const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";

pub fn routes(config: &mut web::ServiceConfig) {
    config
        .service(
            route(["/invocations", "/predictions/{name}", "/predictions/{name}/{version}"])
                .post(invocations),
        )
        .service(route(["/execution-parameters"]).get(execution_parameters))
        .service(route(["/ping"]).get(ping).head(ping).post(ping));
}

pub fn is_health(path: &str) -> bool {
    path == "/ping"
}

async fn ping(state: Shared) -> Result<HttpResponse> {
    state.health.ready()?;
    Ok(HttpResponse::Ok().json(json!({"status": "Healthy"})))
}

/// Sizes that let a batch transform job's requests finish in time.
async fn execution_parameters(state: Shared) -> HttpResponse {
    let settings = &state.settings;
    let is_text = state.registry.all().any(|model| model.kind == Models::Text);
    let (payload, concurrency) = if is_text { (1, 1) } else { (6, 2 * settings.threads as u64) };
    let payload = payload.min(settings.max_request_size.value.0 >> 20);
    let (concurrency, strategy, payload) = settings.platform.job.offer(payload, concurrency);
    HttpResponse::Ok().json(json!({"MaxConcurrentTransforms": concurrency, "BatchStrategy": strategy, "MaxPayloadInMB": payload}))
}

async fn invocations(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let named = http.match_info().get("name").or_else(|| header(&http, TARGET_MODEL));
    let found = match named {
        Some(name) => {
            exchange::resolve(&state, &call, name, http.match_info().get("version")).await?
        }
        None => (state.registry.default_model()?, None),
    };
    let (model, call, [content_type, accept]) = (found.0, call.into_inner(), media_headers(&http));
    call.model.get_or_init(|| model.clone());
    refuse_session(&http)?;
    let text = (model.kind == Models::Text)
        .then(|| Target::new(state.clone(), call.clone(), &http, found, ErrorShape::SageMaker));
    let given = media::content_type(content_type).unwrap_or_default();
    let mut response = match (records::format_of(&state, model, &given), text.transpose()?) {
        (Some(format), text) => {
            let job = Job {
                state: state.clone(),
                call,
                model: model.clone(),
                text,
                format,
                has_header: given.has_header,
            };
            job.answer(&http, payload, accept).await?
        }
        (None, Some(target)) => {
            sagemaker_text::answer(target, &http, payload, [content_type, accept]).await?
        }
        (None, None) => {
            let dialect = Invocation::from_headers(&http, &state);
            let (body, media_type) =
                exchange::run(&state, model, call, &http, payload, dialect).await?;
            HttpResponse::Ok().content_type(media_type).body(body)
        }
    };
    if let Some(attributes) = http.headers().get(CUSTOM_ATTRIBUTES) {
        response
            .headers_mut()
            .insert(HeaderName::from_static(CUSTOM_ATTRIBUTES), attributes.clone());
    }
    Ok(response)
}

fn refuse_session(http: &HttpRequest) -> Result<()> {
    match header(http, "x-amzn-sagemaker-session-id") {
        Some(_) => Err(Error::bad_input("stateful sessions are not supported")),
        None => Ok(()),
    }
}

/// Content-Type and Accept, which streaming and asynchronous calls send under other names.
fn media_headers(http: &HttpRequest) -> [Option<&str>; 2] {
    [("x-amzn-sagemaker-content-type", "content-type"), ("x-amzn-sagemaker-accept", "accept")]
        .map(|(platforms, usual)| header(http, platforms).or_else(|| header(http, usual)))
}

struct Invocation {
    content_type: ContentType,
    accept: Accept,
    default_accept: Option<Format>,
    registry: Arc<Registry>,
}

struct Plan {
    accept: Accept,
    default: Format,
    framing: Framing,
    /// The request was JSON Lines under JSON's name, so the reply is too.
    json_means_lines: bool,
    /// How many lines the request had, if it was made of lines.
    records: Option<usize>,
}

impl Invocation {
    fn from_headers(http: &HttpRequest, state: &Shared) -> Result<Self> {
        let [content_type, accept] = media_headers(http);
        Ok(Self {
            content_type: media::content_type(content_type)?,
            accept: Accept::parse(accept)?,
            default_accept: state.settings.default_accept,
            registry: state.registry.clone(),
        })
    }
}

impl Dialect for Invocation {
    type Plan = Plan;
    type Heading = &'static str;

    fn decode(self, body: Bytes, model: &Model, _: &Call) -> Result<(Request, Plan)> {
        let format = self.content_type.format.or_else(|| Format::recognise(&body));
        let format = format.ok_or_else(|| media::unsupported("the body needs a Content-Type"))?;
        let csv_header = CsvHeader {
            names: model.settings.csv_header.as_deref(),
            is_present: self.content_type.has_header,
        };
        let hints = Hints {
            datatype_of: &|name, position| model.servable.datatype_of(name, position),
            csv_header,
        };
        let codec::Decoded { request, framing, options } = codec::decode(format, &body, hints)?;
        exchange::refuse_adapter(options.adapter.as_deref())?;
        if let Some(other) = options
            .model
            .filter(|name| *name != model.name && self.registry.get(name, None).is_ok())
        {
            return Err(Error::bad_input(format!(
                "to reach model {other}, name it in X-Amzn-SageMaker-Target-Model"
            )));
        }
        let default = self.default_accept.unwrap_or(if format == Format::JsonLines {
            format
        } else {
            Format::Json
        });
        let json_means_lines = framing.json_lines && format == Format::Json;
        let first = request.inputs.first().filter(|_| request.form == Form::Records);
        let records = first.and_then(|input| input.values.tensor.rows());
        Ok((request, Plan { accept: self.accept, default, framing, json_means_lines, records }))
    }

    fn encode(
        plan: Plan,
        response: &Response,
        _: &Model,
        _: &Call,
    ) -> Result<(Encoded, &'static str)> {
        let (format, media_type) =
            plan.accept.choose(plan.default, |format| codec::can_encode(format, response))?;
        let format = if format == Format::Json && plan.json_means_lines {
            Format::JsonLines
        } else {
            format
        };
        let lines = response.rows().unwrap_or(1);
        if matches!(format, Format::Csv | Format::JsonLines)
            && let Some(records) = plan.records.filter(|&records| records > 1 && records != lines)
        {
            return Err(Error::bad_input(format!(
                "the model's answer to {records} records has {lines} rows, so the lines would not \
                 match; send one record a request, or ask for application/json"
            )));
        }
        Ok((codec::encode(format, response, plan.framing)?, media_type))
    }
}

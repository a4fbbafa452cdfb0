//! SageMaker's contract: `/ping`, `/invocations` and `/execution-parameters`.

use std::sync::Arc;

use actix_web::{
    HttpRequest, HttpResponse,
    http::{Method, header::HeaderName},
    web,
};
use bytes::Bytes;
use serde_json::json;

use super::{
    Shared,
    body::Source,
    call::Call,
    exchange::{self, Dialect},
    header, in_path,
    media::{self, Accept, ContentType},
    name_in_path, query,
    records::{self, Job},
    routes::{Routes, about},
    sagemaker_tasks, sagemaker_text,
    target::Target,
};
use crate::{
    codec::{self, CsvHeader, Encoded, Format, Framing},
    config::Models,
    error::{Error, Result},
    registry::{Model, Registry, Resolved},
    servable::{Form, Request, Response},
    task::Task,
};

const TARGET_MODEL: &str = "x-amzn-sagemaker-target-model";
const CUSTOM_ATTRIBUTES: &str = "x-amzn-sagemaker-custom-attributes";

pub fn routes(routes: &mut Routes) {
    let invocation = about("Run a model", "Invocation").taking("Invocation").with(&[
        "TargetModel",
        "AdapterHeader",
        "Adapter",
    ]);
    routes.at(["/invocations"]).on(Method::POST, invocations, invocation);
    // TorchServe's examples use `curl -T`, which sends PUT.
    routes
        .at(["/predictions/{name}", "/predictions/{name}/{version}"])
        .on(Method::POST, invocations, invocation)
        .on(Method::PUT, invocations, invocation);
    routes.at(["/models/{name}/invoke"]).on(Method::POST, invoke, invocation);
    routes.at(["/execution-parameters"]).on(
        Method::GET,
        execution_parameters,
        about("Sizes for a batch transform job", "ExecutionParameters"),
    );
    let place = routes.at(["/ping"]);
    for method in [Method::GET, Method::HEAD, Method::POST] {
        place.on(method, ping, about("Readiness", "Status"));
    }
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
    let is_text = state.registry.all().iter().any(|model| model.kind != Models::Tensors);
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
    let named = in_path(&http, "name").or_else(|| header(&http, TARGET_MODEL).map(str::to_owned));
    let found = match named {
        Some(name) => {
            exchange::resolve(&state, &call, &name, http.match_info().get("version")).await?
        }
        None => (state.registry.default_model()?, None),
    };
    answer(state, call.into_inner(), found, http, payload).await
}

/// SageMaker loads the model on a 404, so nothing else may answer to its name.
async fn invoke(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let found = (state.registry.get(&name_in_path(&http), None)?, None);
    answer(state, call.into_inner(), found, http, payload).await
}

async fn answer(
    state: Shared,
    call: Arc<Call>,
    found: Resolved,
    http: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (mut target, headers) = (Target::new(state, call, found), media_headers(&http));
    refuse_session(&http)?;
    if target.model.kind.reads_bodies() {
        target.pass_on(&http, headers);
    }
    if target.task().is_some() {
        target.read_parameters(query(&http));
    }
    let mut response = match target.task() {
        Some(task) if task.takes_images() => {
            let content_type = headers[0].map(str::to_owned);
            let question =
                move |body: &Bytes| sagemaker_tasks::holds_images(body, content_type.as_deref());
            let (holds_images, body) =
                exchange::look(&target.state, &target.call, (&http, payload), question).await?;
            by_kind(target, holds_images.then_some(task), body, headers).await?
        }
        task => by_kind(target, task, (&http, payload), headers).await?,
    };
    if let Some(attributes) = http.headers().get(CUSTOM_ATTRIBUTES)
        && !response.headers().contains_key(CUSTOM_ATTRIBUTES)
    {
        response
            .headers_mut()
            .insert(HeaderName::from_static(CUSTOM_ATTRIBUTES), attributes.clone());
    }
    Ok(response)
}

/// `task` is the model's, unless the body holds tensors.
async fn by_kind(
    target: Target,
    task: Option<Task>,
    body: impl Source,
    [content_type, accept]: [Option<&str>; 2],
) -> Result<HttpResponse> {
    let (Target { state, call, model, .. }, given) = (&target, media::content_type(content_type));
    let as_records = given
        .as_ref()
        .ok()
        .and_then(|given| Some((records::format_of(state, model, given)?, given.has_header)));
    match (as_records, task) {
        (Some((format, has_header)), _) => {
            Job::new(target, format).answer(body, has_header, accept).await
        }
        (None, Some(task)) => {
            sagemaker_tasks::answer(target, task, body, [content_type, accept]).await
        }
        _ if model.kind.reads_bodies() => target.host_invocation(body).await,
        _ if model.kind == Models::Decoder => {
            sagemaker_text::answer(target, body, [content_type, accept]).await
        }
        _ => {
            let dialect = given.and_then(|given| Invocation::new(given, accept, state));
            let (body, media_type) =
                exchange::run(state, model, call.clone(), body, dialect).await?;
            Ok(HttpResponse::Ok().content_type(media_type).body(body))
        }
    }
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
    fn new(content_type: ContentType, accept: Option<&str>, state: &Shared) -> Result<Self> {
        Ok(Self {
            content_type,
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
        let codec::Decoded { request, framing, options } =
            codec::decode_for(&*model.servable, format, &body, csv_header)?;
        exchange::refuse_adapter(options.adapter.as_deref())?;
        if let Some(other) =
            options.model.filter(|name| *name != model.name && self.registry.has(name))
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

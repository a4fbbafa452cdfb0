//! The routes that manage adapters: SageMaker's and DJL's `/adapters`, and vLLM's two.

use std::sync::Arc;

use actix_web::{FromRequest, HttpRequest, HttpResponse, dev, web};
use futures_util::future::LocalBoxFuture;
use serde_json::{Map, Value, json};

use super::{Shared, body, call::Call, exchange, header, query, route};
use crate::{
    codec::generation::Fields,
    error::{Error, Kind, Result, quoted},
    registry::{Adapters, Model, Registration, access},
};

const PAGE_SIZE: usize = 100;

pub fn routes(config: &mut web::ServiceConfig) {
    let djl =
        |end| route([&format!("/adapters{end}"), &format!("/models/{{model}}/adapters{end}")]);
    let vllm = |end| route([&format!("/v1/{end}"), &format!("/openai/v1/{end}")]);
    config
        .service(djl("").get(list).post(register))
        .service(djl("/{name}/update").post(update))
        .service(djl("/{name}").get(describe).delete(unregister))
        .service(vllm("load_lora_adapter").post(load))
        .service(vllm("unload_lora_adapter").post(unload));
}

/// The model in the path, else the default one, else the only one that takes adapters.
fn adapters_of(state: &Shared, http: &HttpRequest) -> Result<(Arc<Model>, Arc<Adapters>)> {
    let takers: Vec<_> = state.registry.latest().filter(|model| model.adapters.is_some()).collect();
    let model = match (http.match_info().get("model"), &takers[..]) {
        (Some(name), _) => state.registry.get(name, None)?,
        (None, [only]) => only,
        (None, _) => state.registry.default_model()?,
    };
    let adapters = model
        .adapters
        .clone()
        .ok_or_else(|| Error::bad_input(format!("model {} cannot have adapters", model.name)))?;
    Ok((model.clone(), adapters))
}

/// A request that is allowed to change a model's adapters.
struct Management {
    state: Shared,
    call: Arc<Call>,
    model: Arc<Model>,
    adapters: Arc<Adapters>,
    /// From the body, else from the query.
    fields: Fields,
}

impl FromRequest for Management {
    type Error = actix_web::Error;
    type Future = LocalBoxFuture<'static, actix_web::Result<Self>>;

    fn from_request(http: &HttpRequest, payload: &mut dev::Payload) -> Self::Future {
        let parts = <(Shared, web::ReqData<Arc<Call>>, web::Payload)>::from_request(http, payload);
        let http = http.clone();
        Box::pin(async move {
            let (state, call, payload) = parts.await?;
            Ok(Self::begin(state, call, &http, payload).await?)
        })
    }
}

impl Management {
    async fn begin(
        state: Shared,
        call: web::ReqData<Arc<Call>>,
        http: &HttpRequest,
        payload: web::Payload,
    ) -> Result<Self> {
        let (model, adapters) = adapters_of(&state, http)?;
        access::may_manage_adapters(&state.settings, &model)?;
        let reading = body::read(http, payload, &state.settings.max_request_size, false);
        let body =
            exchange::within(&state, &call, &model.settings.request_timeout, reading).await?;
        let mut all: Map<_, _> =
            query(http).into_iter().map(|(key, value)| (key, Value::from(value))).collect();
        let parse = move || {
            let body = body.expand()?;
            if body.trim_ascii().is_empty() {
                Ok(Value::Null)
            } else {
                Fields::parse(&body).map(Fields::into_value)
            }
        };
        all.insert("body".into(), state.pool.admit(usize::MAX, parse).await?);
        let mut fields = Fields::of(all.into())?;
        fields.open("body")?;
        Ok(Self { state, call: call.into_inner(), model, adapters, fields })
    }

    fn text(&mut self, name: &str) -> Result<String> {
        let text = self.fields.take::<String>(name)?.filter(|text| !text.is_empty());
        text.ok_or_else(|| Error::bad_input(format!("{name} is missing")))
    }

    fn switch(&mut self, name: &str, default: bool) -> Result<bool> {
        match self.fields.take::<Value>(name)? {
            None => Ok(default),
            Some(Value::Bool(is_on)) => Ok(is_on),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("true") => Ok(true),
            Some(Value::String(text)) if text.eq_ignore_ascii_case("false") => Ok(false),
            Some(_) => Err(Error::bad_input(format!("{name} is true or false"))),
        }
    }

    fn source(&mut self, name: &str) -> Result<String> {
        access::confine_adapter_source(&self.text(name)?, &self.state.settings, &self.model)
    }

    async fn register(
        self,
        name: &str,
        registration: Registration,
        may_replace: bool,
    ) -> Result<()> {
        if self.state.registry.get(name, None).is_ok() {
            return Err(Error::new(
                Kind::Conflict,
                format!("{} is the name of a model", quoted(name)),
            ));
        }
        self.fields.finish()?;
        let work = self.adapters.register(name, registration, may_replace);
        exchange::within(&self.state, &self.call, &self.model.settings.load_timeout, work).await
    }
}

/// The router leaves a slash encoded.
fn name_in_path(http: &HttpRequest) -> String {
    http.match_info()
        .query("name")
        .replace("%2F", "/")
        .replace("%2f", "/")
        .replace("%2B", "+")
        .replace("%25", "%")
}

fn status(http: &HttpRequest, name: &str, done: &str) -> HttpResponse {
    let shown = header(http, "x-amzn-sagemaker-adapter-alias").unwrap_or(name);
    HttpResponse::Ok().json(json!({"status": format!("Adapter {shown} {done}")}))
}

fn entry(name: &str, Registration { source, preload, pin }: &Registration) -> Value {
    json!({"name": name, "src": source, "preload": preload, "pin": pin})
}

async fn list(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let (adapters, query) = (adapters_of(&state, &http)?.1, query(&http));
    let given = |name| query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
    let limit = given("limit")
        .map_or(Some(PAGE_SIZE), |limit| limit.parse().ok().filter(|&limit| limit > 0));
    let limit = limit.ok_or_else(|| Error::bad_input("limit is a whole number above zero"))?;
    let page = adapters.list(given("next_page_token").unwrap_or_default(), limit.saturating_add(1));
    let mut reply = json!({"adapters": page.iter().take(limit).map(|(name, known)| entry(name, known)).collect::<Value>()});
    if page.len() > limit {
        reply["nextPageToken"] = page[limit - 1].0[..].into();
    }
    Ok(HttpResponse::Ok().json(reply))
}

async fn describe(
    state: Shared,
    call: web::ReqData<Arc<Call>>,
    http: HttpRequest,
) -> Result<HttpResponse> {
    let name = name_in_path(&http);
    let adapters = adapters_of(&state, &http)?.1;
    let known = exchange::within_longest(&state, &call, adapters.describe(&name)).await?;
    Ok(HttpResponse::Ok().json(entry(&name, &known)))
}

async fn register(mut request: Management, http: HttpRequest) -> Result<HttpResponse> {
    let (name, source) = (request.text("name")?, request.source("src")?);
    let registration = Registration {
        source,
        preload: request.switch("preload", true)?,
        pin: request.switch("pin", false)?,
    };
    request.register(&name, registration, false).await?;
    Ok(status(&http, &name, "registered"))
}

async fn update(mut request: Management, http: HttpRequest) -> Result<HttpResponse> {
    let name = name_in_path(&http);
    let old =
        exchange::within_longest(&request.state, &request.call, request.adapters.describe(&name))
            .await?;
    let source = if request.fields.has("src") { request.source("src")? } else { old.source };
    let pin = request.switch("pin", old.pin)?;
    let registration =
        Registration { source, preload: request.switch("preload", old.preload || pin)?, pin };
    request.register(&name, registration, true).await?;
    Ok(status(&http, &name, "updated"))
}

async fn unregister(request: Management, http: HttpRequest) -> Result<HttpResponse> {
    let name = name_in_path(&http);
    request.adapters.unregister(&name)?;
    Ok(status(&http, &name, "unregistered"))
}

fn success(name: &str, done: &str) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("text/plain; charset=utf-8")
        .body(format!("Success: LoRA adapter '{name}' {done} successfully."))
}

async fn load(mut request: Management) -> Result<HttpResponse> {
    let (name, source) = (request.text("lora_name")?, request.source("lora_path")?);
    let may_replace = request.switch("load_inplace", false)?;
    let pin =
        may_replace && request.adapters.knows(&name) && request.adapters.describe(&name).await?.pin;
    request.register(&name, Registration { source, preload: true, pin }, may_replace).await?;
    Ok(success(&name, "added"))
}

async fn unload(mut request: Management) -> Result<HttpResponse> {
    let name = request.text("lora_name")?;
    request.adapters.unregister(&name)?;
    Ok(success(&name, "removed"))
}

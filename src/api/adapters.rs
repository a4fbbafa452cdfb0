//! The routes that manage adapters: SageMaker's and DJL's `/adapters`, and vLLM's two.

use std::sync::Arc;

use actix_web::{FromRequest, HttpRequest, HttpResponse, dev, http::Method, web};
use futures_util::future::LocalBoxFuture;
use serde_json::{Value, json};

use super::{
    Shared,
    call::Call,
    exchange, header, in_path, name_in_path, page,
    routes::{Routes, about},
};
use crate::{
    codec::Fields,
    error::{Error, Kind, Result, quoted},
    registry::{Adapters, Model, Registration, access},
};

pub fn routes(routes: &mut Routes) {
    let djl = |end| [format!("/adapters{end}"), format!("/models/{{model}}/adapters{end}")];
    let vllm = |end| [format!("/v1/{end}"), format!("/openai/v1/{end}")];
    routes
        .at(djl(""))
        .on(Method::GET, list, about("The adapters", "Adapters").with(&["PageToken", "Limit"]))
        .on(Method::POST, register, about("Register an adapter", "Status").taking("Adapter"));
    routes.at(djl("/{name}/update")).on(
        Method::POST,
        update,
        about("Load an adapter again, or change it", "Status").taking("Adapter"),
    );
    routes
        .at(djl("/{name}"))
        .on(Method::GET, describe, about("Where an adapter comes from", "Adapter"))
        .on(Method::DELETE, unregister, about("Unregister an adapter", "Status"));
    routes.at(vllm("load_lora_adapter")).on(
        Method::POST,
        load,
        about("Register an adapter, as vLLM does", "Text").taking("Lora"),
    );
    routes.at(vllm("unload_lora_adapter")).on(
        Method::POST,
        unload,
        about("Unregister an adapter, as vLLM does", "Text").taking("Lora"),
    );
}

/// The model in the path, else the default one, else the only one that takes adapters.
fn adapters_of(state: &Shared, http: &HttpRequest) -> Result<(Arc<Model>, Arc<Adapters>)> {
    let mut takers = state.registry.latest();
    takers.retain(|model| model.adapters.is_some());
    let model = match (in_path(http, "model"), &takers[..]) {
        (Some(name), _) => state.registry.get(&name, None)?,
        (None, [only]) => only.clone(),
        (None, _) => state.registry.default_model()?,
    };
    let adapters = model
        .adapters
        .clone()
        .ok_or_else(|| Error::bad_input(format!("model {} cannot have adapters", model.name)))?;
    Ok((model, adapters))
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
        let fields = exchange::fields(&state, &call, http, payload).await?;
        Ok(Self { state, call: call.into_inner(), model, adapters, fields })
    }

    fn source(&mut self, name: &str) -> Result<String> {
        access::confine_adapter_source(&self.fields.text(name)?, &self.state.settings, &self.model)
    }

    async fn register(
        self,
        name: &str,
        registration: Registration,
        may_replace: bool,
    ) -> Result<()> {
        if self.state.registry.has(name) {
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

fn status(http: &HttpRequest, name: &str, done: &str) -> HttpResponse {
    let shown = header(http, "x-amzn-sagemaker-adapter-alias").unwrap_or(name);
    HttpResponse::Ok().json(json!({"status": format!("Adapter {shown} {done}")}))
}

fn entry(name: &str, Registration { source, preload, pin, .. }: &Registration) -> Value {
    json!({"name": name, "src": source, "preload": preload, "pin": pin})
}

async fn list(state: Shared, http: HttpRequest) -> Result<HttpResponse> {
    let adapters = adapters_of(&state, &http)?.1;
    page(&http, "adapters", |after, limit| {
        let listed = adapters.list(after, limit).into_iter();
        listed.map(|(name, known)| (name.clone(), entry(&name, &known))).collect()
    })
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
    let (name, source) = (request.fields.text("name")?, request.source("src")?);
    let registration = Registration {
        source,
        preload: request.fields.switch("preload", true)?,
        pin: request.fields.switch("pin", false)?,
        is_late: true,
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
    let pin = request.fields.switch("pin", old.pin)?;
    let preload = request.fields.switch("preload", old.preload || pin)?;
    let registration = Registration { source, preload, pin, is_late: true };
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
    let (name, source) = (request.fields.text("lora_name")?, request.source("lora_path")?);
    let may_replace = request.fields.switch("load_inplace", false)?;
    let pin =
        may_replace && request.adapters.knows(&name) && request.adapters.describe(&name).await?.pin;
    request
        .register(&name, Registration { source, preload: true, pin, is_late: true }, may_replace)
        .await?;
    Ok(success(&name, "added"))
}

async fn unload(mut request: Management) -> Result<HttpResponse> {
    let name = request.fields.text("lora_name")?;
    request.adapters.unregister(&name)?;
    Ok(success(&name, "removed"))
}

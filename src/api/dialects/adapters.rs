//! The routes that manage adapters: SageMaker's and DJL's `/adapters`, and vLLM's two.

use std::sync::Arc;

use actix_web::http::Method;
use berth_codec::Fields;
use berth_core::{
    bad_input,
    error::{Error, Kind, Result, quoted},
};
use berth_serve::{
    RequestContext,
    registry::{Adapters, Model, Registration, access},
};
use serde_json::{Value, json};

use crate::http::{Incoming, Outgoing, Routes, about, json_reply};

pub fn routes(routes: &mut Routes) {
    let djl = |end| [format!("/adapters{end}"), format!("/models/{{model}}/adapters{end}")];
    let vllm = |end| [format!("/v1/{end}"), format!("/openai/v1/{end}")];
    routes
        .at(djl(""))
        .on(Method::GET, list, about("The adapters", "Adapters").with(&["PageToken", "Limit"]))
        .on(Method::POST, register, about("Register an adapter", "Status").taking("Adapter"));
    let updating = about("Load an adapter again, or change it", "Status").taking("Adapter");
    routes.at(djl("/{name}/update")).on(Method::POST, update, updating);
    routes
        .at(djl("/{name}"))
        .on(Method::GET, describe, about("Where an adapter comes from", "Adapter"))
        .on(Method::DELETE, unregister, about("Unregister an adapter", "Status"));
    let loading = about("Register an adapter, as vLLM does", "Text").taking("Lora");
    routes.at(vllm("load_lora_adapter")).on(Method::POST, load, loading);
    let unloading = about("Unregister an adapter, as vLLM does", "Text").taking("Lora");
    routes.at(vllm("unload_lora_adapter")).on(Method::POST, unload, unloading);
}

/// The model in the path, else the only one that takes adapters, else the default one.
fn adapters_of(request: &Incoming) -> Result<(Arc<Model>, Arc<Adapters>)> {
    let registry = &request.app().registry;
    let mut takers = registry.latest();
    takers.retain(|model| model.adapters.is_some());
    let model = match (request.in_path("model"), &takers[..]) {
        (Some(name), _) => registry.get(&name, None)?,
        (None, [only]) => only.clone(),
        (None, _) => registry.default_model()?,
    };
    let refusal = || bad_input!("model {} cannot have adapters", model.name);
    Ok((model.clone(), model.adapters.clone().ok_or_else(refusal)?))
}

/// A request that is allowed to change a model's adapters.
struct Management {
    context: Arc<RequestContext>,
    model: Arc<Model>,
    adapters: Arc<Adapters>,
    /// From the body, else from the query.
    fields: Fields,
}

impl Management {
    async fn begin(request: &mut Incoming) -> Result<Self> {
        let (model, adapters) = adapters_of(request)?;
        access::may_manage_adapters(&request.app().settings, &model)?;
        let fields = request.fields().await?;
        Ok(Self { context: request.context.clone(), model, adapters, fields })
    }

    fn source(&mut self, name: &str) -> Result<String> {
        let source = self.fields.text(name)?;
        access::confine_adapter_source(&source, &self.context.app.settings, &self.model)
    }

    async fn register(
        self,
        name: &str,
        registration: Registration,
        may_replace: bool,
    ) -> Result<()> {
        if self.context.app.registry.has(name) {
            let message = format!("{} is the name of a model", quoted(name));
            return Err(Error::new(Kind::Conflict, message));
        }
        self.fields.finish()?;
        let work = self.adapters.register(name, registration, may_replace);
        self.context.within(&self.model.settings.load_timeout, work).await
    }
}

fn status(request: &Incoming, name: &str, done: &str) -> Result<Outgoing> {
    let shown = request.header("x-amzn-sagemaker-adapter-alias").unwrap_or(name);
    json_reply(json!({"status": format!("Adapter {shown} {done}")}))
}

fn entry(name: &str, Registration { source, preload, pin, .. }: &Registration) -> Value {
    json!({"name": name, "src": source, "preload": preload, "pin": pin})
}

async fn list(request: Incoming) -> Result<Outgoing> {
    let (_, adapters) = adapters_of(&request)?;
    json_reply(request.page("adapters", |after, limit| {
        let listed = adapters.list(after, limit).into_iter();
        listed.map(|(name, known)| (name.clone(), entry(&name, &known))).collect()
    })?)
}

async fn describe(request: Incoming) -> Result<Outgoing> {
    let name = request.name();
    let (_, adapters) = adapters_of(&request)?;
    json_reply(entry(&name, &request.context.within_longest(adapters.describe(&name)).await?))
}

async fn register(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = change.fields.text("name")?;
    let registration = Registration {
        source: change.source("src")?,
        preload: change.fields.switch("preload", true)?,
        pin: change.fields.switch("pin", false)?,
        is_late: true,
    };
    change.register(&name, registration, false).await?;
    status(&request, &name, "registered")
}

async fn update(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = request.name();
    let old = request.context.within_longest(change.adapters.describe(&name)).await?;
    let source = if change.fields.has("src") { change.source("src")? } else { old.source };
    let pin = change.fields.switch("pin", old.pin)?;
    let preload = change.fields.switch("preload", old.preload || pin)?;
    change.register(&name, Registration { source, preload, pin, is_late: true }, true).await?;
    status(&request, &name, "updated")
}

async fn unregister(mut request: Incoming) -> Result<Outgoing> {
    let name = request.name();
    Management::begin(&mut request).await?.adapters.unregister(&name)?;
    status(&request, &name, "unregistered")
}

fn success(name: &str, done: &str) -> Result<Outgoing> {
    let text = format!("Success: LoRA adapter '{name}' {done} successfully.");
    Ok(Outgoing::new("text/plain; charset=utf-8", text.into_bytes()))
}

async fn load(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = change.fields.text("lora_name")?;
    let source = change.source("lora_path")?;
    let may_replace = change.fields.switch("load_inplace", false)?;
    let pin =
        may_replace && change.adapters.knows(&name) && change.adapters.describe(&name).await?.pin;
    let registration = Registration { source, preload: true, pin, is_late: true };
    change.register(&name, registration, may_replace).await?;
    success(&name, "added")
}

async fn unload(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = change.fields.text("lora_name")?;
    change.adapters.unregister(&name)?;
    success(&name, "removed")
}

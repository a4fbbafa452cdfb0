//! The routes that manage adapters: SageMaker's and DJL's `/adapters`, and vLLM's two.

use std::sync::Arc;

use actix_web::http::Method;
use berth_codec::Fields;
use berth_config::ModelSettings;
use berth_core::error::Result;
use berth_serve::{
    RequestContext,
    registry::{AdapterRequest, Adapters, IfKnown, Model, access},
};
use serde_json::json;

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
        .on(
            Method::GET,
            describe,
            about("An adapter's source, and its version in memory", "Adapter"),
        )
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
    Ok((model.clone(), model.adapters()?.clone()))
}

/// A request that is allowed to change a model's adapters.
struct Management {
    context: Arc<RequestContext>,
    /// The model itself is not held, since a reload may replace it before the change has its turn.
    model: String,
    settings: ModelSettings,
    /// From the body, else from the query.
    fields: Fields,
}

impl Management {
    async fn begin(request: &mut Incoming) -> Result<Self> {
        let (model, _) = adapters_of(request)?;
        access::may_manage_adapters(&request.app().settings, &model)?;
        let fields = request.fields().await?;
        let context = request.context.clone();
        Ok(Self { context, model: model.name.clone(), settings: model.settings.clone(), fields })
    }

    fn source(&mut self, name: &str) -> Result<String> {
        let source = self.fields.text(name)?;
        access::confine_adapter_source(&source, &self.context.app.settings, &self.settings)
    }

    fn switch(&mut self, name: &str) -> Result<Option<bool>> {
        self.fields.has(name).then(|| self.fields.switch(name, false)).transpose()
    }

    async fn register(self, name: &str, request: AdapterRequest) -> Result<()> {
        self.fields.finish()?;
        let work = self.context.app.registry.register(&self.model, name, request);
        self.context.within(&self.settings.load_timeout, work).await
    }

    async fn unregister(self, name: &str) -> Result<()> {
        let work = self.context.app.registry.unregister(&self.model, name);
        self.context.within(&self.settings.load_timeout, work).await
    }
}

fn status(request: &Incoming, name: &str, done: &str) -> Result<Outgoing> {
    let shown = request.header("x-amzn-sagemaker-adapter-alias").unwrap_or(name);
    json_reply(json!({"status": format!("Adapter {shown} {done}")}))
}

async fn list(request: Incoming) -> Result<Outgoing> {
    let (_, adapters) = adapters_of(&request)?;
    json_reply(request.page("adapters", |after, limit| {
        let listed = adapters.list(after, limit).into_iter();
        listed.map(|(name, known)| (name.clone(), known.entry(&name))).collect()
    })?)
}

async fn describe(request: Incoming) -> Result<Outgoing> {
    let name = request.name();
    let (_, adapters) = adapters_of(&request)?;
    json_reply(
        adapters.details(&name, &request.context.within_longest(adapters.describe(&name)).await?),
    )
}

async fn register(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = change.fields.text("name")?;
    let wanted = AdapterRequest {
        if_known: IfKnown::Refuse,
        source: Some(change.source("src")?),
        preload: change.switch("preload")?,
        pin: change.switch("pin")?,
    };
    change.register(&name, wanted).await?;
    status(&request, &name, "registered")
}

async fn update(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = request.name();
    let wanted = AdapterRequest {
        if_known: IfKnown::Update,
        source: change.fields.has("src").then(|| change.source("src")).transpose()?,
        preload: change.switch("preload")?,
        pin: change.switch("pin")?,
    };
    change.register(&name, wanted).await?;
    status(&request, &name, "updated")
}

async fn unregister(mut request: Incoming) -> Result<Outgoing> {
    let name = request.name();
    Management::begin(&mut request).await?.unregister(&name).await?;
    status(&request, &name, "unregistered")
}

fn success(name: &str, done: &str) -> Result<Outgoing> {
    let text = format!("Success: LoRA adapter '{name}' {done} successfully.");
    Ok(Outgoing::new("text/plain; charset=utf-8", text.into_bytes()))
}

async fn load(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = change.fields.text("lora_name")?;
    let source = Some(change.source("lora_path")?);
    let may_replace = change.fields.switch("load_inplace", false)?;
    let if_known = if may_replace { IfKnown::Replace } else { IfKnown::Refuse };
    change
        .register(&name, AdapterRequest { if_known, source, preload: Some(true), pin: None })
        .await?;
    success(&name, "added")
}

async fn unload(mut request: Incoming) -> Result<Outgoing> {
    let mut change = Management::begin(&mut request).await?;
    let name = change.fields.text("lora_name")?;
    change.unregister(&name).await?;
    success(&name, "removed")
}

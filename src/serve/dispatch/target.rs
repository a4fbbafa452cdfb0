//! One request to one model, and the adapter that it names.

use std::sync::Arc;

use berth_codec::{
    CsvHeader, Decoded, Group, Heading, Hints, generation,
    sagemaker::{self, tasks::Style},
    tasks::form,
};
use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result, quoted},
    format::Format,
    memory::Permit,
    raw::Message,
    task::Task,
};
use berth_runtime::{
    service::{Adapter, Call, HookService},
    trace::Stages,
};
use bytes::Bytes;
use serde_json::{Map, Value};

use crate::{
    clock::seconds_since_1970,
    context::RequestContext,
    registry::{Model, Service},
};

/// How many of one request's records, or adapters, are worked on together.
pub(super) const AT_ONCE: usize = 64;

#[derive(Clone)]
pub struct Target {
    pub context: Arc<RequestContext>,
    pub model: Arc<Model>,
    /// Named outside the body, or in place of the model.
    pub adapter: Option<String>,
    /// Those that were given outside the body.
    pub parameters: Map<String, Value>,
    /// What a Python handler is told besides the body.
    pub envelope: Message,
    /// How many workflows it is a step of.
    pub(super) depth: usize,
    pub(super) passage: Passage,
}

/// Where a request is on its way through hooks.
#[derive(Clone)]
pub(super) enum Passage {
    Outside,
    Before(Arc<dyn HookService>),
    /// The hooks themselves ask.
    Behind,
}

impl Target {
    pub fn new(context: Arc<RequestContext>, model: Arc<Model>) -> Self {
        context.model.get_or_init(|| model.clone());
        Self::unrecorded(context, model)
    }

    /// For a request that stays out of the model's metrics.
    pub(super) fn unrecorded(context: Arc<RequestContext>, model: Arc<Model>) -> Self {
        let mut parameters = model.settings.text.parameters.clone();
        if !model.services.info.parameters.is_empty() {
            parameters = generation::defaults::over(parameters, &model.services.info.parameters);
        }
        Self {
            context,
            model,
            adapter: None,
            parameters,
            envelope: Message::default(),
            depth: 0,
            passage: Passage::Outside,
        }
    }

    /// `name` is a model's or an adapter's. Finding an adapter may take a load.
    pub async fn named(
        context: Arc<RequestContext>,
        name: &str,
        version: Option<&str>,
    ) -> Result<Self> {
        let registry = &context.app.registry;
        if let Some(model) = registry.find(name, version)? {
            return Ok(Self::new(context, model));
        }
        let base = Box::pin(context.within_longest(registry.base_of(name, version))).await?;
        Ok(Self { adapter: Some(name.to_owned()), ..Self::new(context, base) })
    }

    pub fn default_model(context: Arc<RequestContext>) -> Result<Self> {
        let model = context.app.registry.default_model()?;
        Ok(Self::new(context, model))
    }

    pub fn name_adapter(&mut self, name: String) -> Result<()> {
        self.adapter = agree(Some(name), self.adapter.take())?;
        Ok(())
    }

    pub fn read_parameters(&mut self, query: Vec<(String, String)>) {
        let parameters = query.into_iter().filter(|(name, _)| name != "adapter");
        self.parameters.extend(form::as_parameters(parameters));
    }

    pub async fn within_deadline<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.context.within(&self.model.settings.request_timeout, work).await
    }

    /// Reads a body of tensors, in the datatypes that the model is known to take.
    pub fn decode_tensors(
        &self,
        format: Format,
        body: &Bytes,
        csv_header: CsvHeader<'_>,
    ) -> Result<Decoded> {
        let datatype_of = &|name: &str, position| self.model.datatype_of(name, position);
        let decoded = berth_codec::decode(format, body, Hints { datatype_of, csv_header })?;
        refuse_adapter(decoded.options.adapter.as_deref())?;
        Ok(decoded)
    }

    /// How `/invocations`, records and steps read a body for a generator.
    pub fn decode_prompts(&self, body: Value) -> Result<generation::Decoded> {
        let task = self.model.task().unwrap_or(Task::TextGeneration);
        sagemaker::generation::decode(body, self.model.generation_format(), task, &self.parameters)
    }

    /// How `/invocations`, records and steps read a body for this task, to be answered in `format`.
    pub fn task_style(&self, task: Task, format: Format) -> Style {
        let settings = &self.model.settings.text;
        let names_pooling =
            settings.task.as_deref().and_then(Task::named) == Some(Task::SentenceEmbedding);
        Style::new(task, settings.format_for(task), names_pooling, format)
    }

    pub(super) fn call(&self, adapter: Option<Arc<Adapter>>, memory: &Permit) -> Call {
        Call {
            deadline: self.context.started + self.model.settings.request_timeout.value,
            adapter,
            memory: memory.clone(),
            stages: self.context.span.get().cloned().map(Stages::within),
        }
    }

    /// Settles the adapter of each group of a body, which all the ways of naming one must agree on.
    pub(super) async fn address<T>(
        &self,
        groups: &mut [Group<T>],
        model_field: Option<String>,
        memory: &Permit,
    ) -> Result<Heading> {
        let named = agree(self.adapter.clone(), self.adapter_in(model_field).await?)?;
        if let Some(name) = named.as_ref().filter(|_| groups.len() > 1) {
            bail!("the request names {}, and other adapters in its list", quoted(name));
        }
        let default =
            self.model.adapters.as_ref().and_then(|adapters| adapters.default_name.as_ref());
        for Group { adapter, .. } in groups.iter_mut() {
            let wants_base = adapter.take_if(|name| name.is_empty()).is_some();
            *adapter =
                agree(named.clone(), adapter.take())?.or(default.filter(|_| !wants_base).cloned());
            if let Some(name) = adapter {
                self.context.note_adapter(name);
            }
        }
        let sole = if let [only] = groups { only.adapter.as_ref() } else { None };
        Ok(self.heading(sole, memory))
    }

    /// Clients put anything in `model`, so an unknown name matters only where it could be a
    /// mistyped adapter.
    async fn adapter_in(&self, model_field: Option<String>) -> Result<Option<String>> {
        let Some(name) = model_field.filter(|name| !name.is_empty()) else { return Ok(None) };
        let has_adapters = self.model.adapters.as_ref().is_some_and(|all| all.may_have_any());
        match Self::named(self.context.clone(), &name, None).await {
            Ok(named) if named.model.name == self.model.name => Ok(named.adapter),
            Ok(other) => Err(bad_input!(
                "to reach model {}, name it in X-Amzn-SageMaker-Target-Model",
                other.model.name
            )),
            Err(error)
                if error.kind == Kind::NotFound && (!has_adapters || self.adapter.is_some()) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// For a service that takes no adapter, this is known before the body is read.
    pub fn refuse_stray_adapter(&self, service: Service) -> Result<()> {
        match service {
            Service::Generate | Service::Task(_) => Ok(()),
            Service::Infer | Service::Raw | Service::Workflow => {
                refuse_adapter(self.adapter.as_deref())
            }
        }
    }

    pub async fn load_adapter(&self, name: Option<&str>) -> Result<Option<Arc<Adapter>>> {
        match (name, &self.model.adapters) {
            (Some(name), Some(adapters)) => adapters.get(name).await.map(Some),
            _ => refuse_adapter(name).map(|()| None),
        }
    }

    pub(super) fn heading(&self, adapter: Option<&String>, memory: &Permit) -> Heading {
        Heading {
            id: self.context.reply_id().to_owned(),
            model: adapter.map_or(self.model.shown_name(), |name| name).to_owned(),
            version: self.model.version.clone(),
            created: seconds_since_1970(),
            memory: memory.clone(),
        }
    }
}

fn agree(first: Option<String>, second: Option<String>) -> Result<Option<String>> {
    match (first, second) {
        (Some(first), Some(second)) if first != second => Err(bad_input!(
            "the request names two adapters, {} and {}",
            quoted(&first),
            quoted(&second)
        )),
        (first, second) => Ok(first.or(second)),
    }
}

/// The base model must never answer in an adapter's place.
pub fn refuse_adapter(name: Option<&str>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    let message = format!("there is no adapter {}; this model has none", quoted(name));
    Err(Error::new(Kind::NotFound, message))
}

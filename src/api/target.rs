//! One request to one model, and the adapters that it names.

use std::{sync::Arc, time::SystemTime};

use serde_json::{Map, Value};

use super::{Shared, call::Call, exchange};
use crate::{
    adapter::Adapter,
    codec::{Heading, tasks::images},
    error::{Error, Kind, Result, quoted},
    hosted::Message,
    registry::{Model, Resolved},
};

/// How many of one request's records, or adapters, are worked on together.
const AT_ONCE: usize = 64;

pub struct Target {
    pub state: Shared,
    pub call: Arc<Call>,
    pub model: Arc<Model>,
    /// The adapters that were named outside the body.
    pub adapters: Vec<String>,
    /// A task's parameters that were given outside the body.
    pub parameters: Map<String, Value>,
    /// What a handler script is told besides the body.
    pub message: Message,
}

impl Target {
    pub fn new(state: Shared, call: Arc<Call>, (model, adapter): Resolved) -> Self {
        call.model.get_or_init(|| model.clone());
        let adapters = call.adapters.iter().cloned().chain(adapter).collect();
        Self {
            state,
            call,
            parameters: model.settings.text.parameters.clone(),
            model,
            adapters,
            message: Message::default(),
        }
    }

    pub async fn within_deadline<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        exchange::within(&self.state, &self.call, &self.model.settings.request_timeout, work).await
    }

    pub fn read_parameters(&mut self, query: Vec<(String, String)>) {
        let parameters = query.into_iter().filter(|(name, _)| name != "adapter");
        self.parameters.extend(parameters.map(|(name, text)| (name, images::as_parameter(&text))));
    }

    /// A request must not fill the queue by itself.
    pub fn at_once(&self) -> usize {
        AT_ONCE.min(self.model.settings.max_queue.value)
    }

    /// Settles the adapter of each part of a body, which all the ways of naming one must agree on.
    pub fn choose_adapters<'a>(
        &self,
        parts: impl ExactSizeIterator<Item = &'a mut Option<String>>,
        by_model_name: Option<String>,
    ) -> Result<()> {
        if let Some(name) =
            self.adapters.iter().chain(&by_model_name).next().filter(|_| parts.len() > 1)
        {
            return Err(Error::bad_input(format!(
                "the request names {}, and other adapters in its list",
                quoted(name)
            )));
        }
        for adapter in parts {
            let wants_base = adapter.take_if(|name| name.is_empty()).is_some();
            let mut named = self.adapters.iter().chain(&by_model_name).chain(&*adapter);
            let first = named.next().cloned();
            if let Some((first, other)) =
                first.as_ref().zip(named.find(|other| Some(*other) != first.as_ref()))
            {
                return Err(Error::bad_input(format!(
                    "the request names two adapters, {} and {}",
                    quoted(first),
                    quoted(other)
                )));
            }
            *adapter =
                first.or_else(|| self.model.adapters.as_ref()?.own.clone().filter(|_| !wants_base));
            adapter.iter().for_each(|name| self.call.note_adapter(name));
        }
        Ok(())
    }

    /// Clients put anything in `model`, so an unknown name matters only where it could be a
    /// mistyped adapter.
    pub async fn adapter_in_model_field(&self, name: Option<&str>) -> Result<Option<String>> {
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        let has_adapters =
            self.model.adapters.as_ref().is_some_and(|adapters| adapters.may_have_any());
        let resolving = self.state.registry.resolve(name, None);
        match self.within_deadline(resolving).await {
            Ok((model, adapter)) if model.name == self.model.name => Ok(adapter),
            Ok((other, _)) => Err(Error::bad_input(format!(
                "to reach model {}, name it in X-Amzn-SageMaker-Target-Model",
                other.name
            ))),
            Err(error) if error.kind == Kind::NotFound && !has_adapters => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Loads it if need be.
    pub async fn adapter(&self, name: Option<&str>) -> Result<Option<Arc<Adapter>>> {
        match (name, &self.model.adapters) {
            (Some(name), Some(adapters)) => adapters.get(name).await.map(Some),
            _ => exchange::refuse_adapter(name).map(|()| None),
        }
    }

    /// For a reply from these adapters.
    pub fn heading<'a>(
        &self,
        mut adapters: impl ExactSizeIterator<Item = &'a Option<String>>,
    ) -> Heading {
        let sole = (adapters.len() == 1).then(|| adapters.next()?.clone()).flatten();
        Heading {
            id: self.call.reply_id().to_owned(),
            model: sole.unwrap_or_else(|| self.model.name.clone()),
            version: self.model.version.clone(),
            created: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
        }
    }
}

//! Which models are loaded, and under what names.

pub mod access;
mod adapters;
mod discover;
mod generators;
mod load;
mod locate;
mod memory;
mod scripts;
mod unsupported;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

pub use adapters::{Adapters, Registration};
pub use load::{blocking, load_all};

use crate::{
    config::{ModelSettings, Models},
    error::{Error, Kind, Result, listed, quoted},
    metrics::ModelMetrics,
    servable::Servable,
    store::Store,
};

/// One version of a model, ready to answer.
pub struct Model {
    pub name: String,
    pub version: Option<String>,
    /// Its Hub id or its path, which OpenAI clients of other servers use as its name.
    pub alias: Option<String>,
    pub kind: Models,
    pub file: PathBuf,
    pub settings: ModelSettings,
    pub metrics: Arc<ModelMetrics>,
    pub servable: Box<dyn Servable>,
    /// `None` for a kind of model that cannot have any.
    pub adapters: Option<Arc<Adapters>>,
}

pub struct Registry {
    /// Each model's versions, lowest first.
    models: BTreeMap<String, Vec<Arc<Model>>>,
    default: Option<String>,
    /// Keeps the cached files in place, since an evicted adapter is read from them again.
    _store: Store,
}

impl Registry {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.keys().map(String::as_str)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.models.values().flatten()
    }

    pub fn versions(&self, name: &str) -> Vec<&str> {
        self.models
            .get(name)
            .into_iter()
            .flatten()
            .filter_map(|model| model.version.as_deref())
            .collect()
    }

    /// With no version, the highest.
    pub fn get(&self, name: &str, version: Option<&str>) -> Result<&Arc<Model>> {
        let not_found = |message| Error::new(Kind::NotFound, message);
        let versions = self.models.get(name).ok_or_else(|| {
            not_found(format!(
                "there is no model {}; the server has {}",
                quoted(name),
                listed(self.names())
            ))
        })?;
        let found =
            versions.iter().rfind(|model| version.is_none() || model.version.as_deref() == version);
        found.ok_or_else(|| {
            let others = Some(listed(self.versions(name))).filter(|others| !others.is_empty());
            let (version, others) =
                (quoted(version.unwrap_or_default()), others.unwrap_or("none".into()));
            not_found(format!("model {name} has no version {version}; it has {others}"))
        })
    }

    /// Each model's highest version.
    pub fn latest(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.models.values().filter_map(|versions| versions.last())
    }

    /// Whether it names a model or a known adapter. Health needs no API key, so this loads nothing.
    pub fn check_known(&self, name: &str, version: Option<&str>) -> Result<()> {
        let is_adapter = self
            .all()
            .filter_map(|model| model.adapters.as_ref())
            .any(|adapters| adapters.knows(name));
        if is_adapter { Ok(()) } else { self.get(name, version).map(drop) }
    }

    /// The model that `name` stands for, and the adapter if it is an adapter's name.
    pub async fn resolve(
        &self,
        name: &str,
        version: Option<&str>,
    ) -> Result<(&Arc<Model>, Option<String>)> {
        let aliased = self
            .latest()
            .find(|model| model.kind == Models::Text && model.alias.as_deref() == Some(name));
        let own =
            aliased.filter(|_| !self.models.contains_key(name)).map_or(name, |model| &model.name);
        let unknown = match self.get(own, version) {
            Err(error) if !self.models.contains_key(own) => error,
            found => return found.map(|model| (model, None)),
        };
        let bases = self.names().filter_map(|name| self.get(name, version).ok());
        let mut bases: Vec<_> =
            bases.filter_map(|model| Some((model, model.adapters.as_ref()?))).collect();
        let has_any = bases.iter().any(|(_, adapters)| adapters.may_have_any());
        bases.sort_by_key(|(model, adapters)| {
            (!adapters.knows(name), Some(&model.name) != self.default.as_ref())
        });
        for (model, adapters) in bases {
            if adapters.exists(name).await? {
                return Ok((model, Some(name.to_owned())));
            }
        }
        Err(Error::new(
            unknown.kind,
            unknown.message + if has_any { ", and no adapter of that name" } else { "" },
        ))
    }

    /// The model for a request that names none.
    pub fn default_model(&self) -> Result<&Arc<Model>> {
        match &self.default {
            Some(name) => self.get(name, None),
            None => Err(Error::bad_input(format!(
                "there are several models: {}; name one in X-Amzn-SageMaker-Target-Model, or set --default-model",
                listed(self.names())
            ))),
        }
    }
}

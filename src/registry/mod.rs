//! Which models are loaded, and under what names.

mod discover;
mod load;
mod locate;
mod unsupported;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

pub use load::load_all;

use crate::{
    config::ModelSettings,
    error::{Error, Kind, Result, listed, quoted},
    metrics::ModelMetrics,
    servable::Servable,
};

/// One version of a model, ready to answer.
pub struct Model {
    pub name: String,
    pub version: Option<String>,
    pub file: PathBuf,
    pub settings: ModelSettings,
    pub metrics: Arc<ModelMetrics>,
    pub servable: Box<dyn Servable>,
}

pub struct Registry {
    /// Each model's versions, lowest first.
    models: BTreeMap<String, Vec<Arc<Model>>>,
    default: Option<String>,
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

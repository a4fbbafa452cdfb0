//! Which models are loaded, and under what names.

pub mod access;
mod adapters;
mod causal_lm;
mod changes;
mod checkpoints;
mod code;
mod discover;
mod edits;
mod files;
mod folder;
mod found;
mod hooks;
mod host;
mod index;
mod known_answers;
mod links;
mod load;
mod locate;
mod memory;
mod model;
mod placement;
mod plan;
mod policy;
mod pressure;
mod python;
mod sample;
mod scripts;
mod sources;
mod stamp;
mod start;
mod tabular;
mod torchserve;
mod triton;
mod turns;
mod versions;
mod waiting;
mod workflows;

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

pub use adapters::{Adapters, Registration};
use berth_core::{
    bad_input,
    error::{Error, Kind, Result, listed, quoted, some_of},
    memory::Ledger,
};
pub use edits::{AdapterRequest, IfKnown};
use futures_util::future::BoxFuture;
pub use host::resident_memory;
pub use index::Listing;
pub(crate) use known_answers::check as check_known_answers;
pub use model::{Model, Service, Workflow};
use parking_lot::RwLock;
pub use start::load_all;
pub use waiting::blocking;

/// Puts requests to a registry's default model, before that takes any traffic.
pub type Examiner =
    Arc<dyn Fn(Arc<Registry>, Arc<Model>) -> BoxFuture<'static, Result<()>> + Send + Sync>;

pub struct Registry {
    /// Each model's versions, never none. The last is the default: the highest, unless one is chosen.
    models: RwLock<BTreeMap<String, Vec<Arc<Model>>>>,
    default: Option<String>,
    /// The server's source is a folder of models, and not itself one.
    has_repository: bool,
    loader: Arc<load::Loader>,
    examiner: Examiner,
    changes: turns::Changes,
}

impl Registry {
    fn new(
        loader: Arc<load::Loader>,
        examiner: Examiner,
        loaded: Vec<Arc<Model>>,
        default: Option<String>,
    ) -> Arc<Self> {
        let has_repository = loaded.iter().all(|model| model.origin.entry.is_some());
        let mut models: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for model in loaded {
            models.entry(model.name.clone()).or_default().push(model);
        }
        Arc::new(Self {
            models: RwLock::new(models),
            default,
            has_repository,
            loader,
            examiner,
            changes: turns::Changes::new(),
        })
    }

    pub(crate) fn ledger(&self) -> Arc<Ledger> {
        self.loader.budget.ledger.clone()
    }

    pub fn names(&self) -> Vec<String> {
        self.models.read().keys().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        self.models.read().values().flatten().cloned().collect()
    }

    /// Each model's default version.
    pub fn latest(&self) -> Vec<Arc<Model>> {
        self.page("", usize::MAX)
    }

    /// Each model's default version, in order of name, after `after`.
    pub fn page(&self, after: &str, limit: usize) -> Vec<Arc<Model>> {
        let models = self.models.read();
        let rest = models.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        rest.filter_map(|(_, versions)| versions.last().cloned()).take(limit).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.models.read().contains_key(name)
    }

    pub fn versions_of(&self, name: &str) -> Vec<Arc<Model>> {
        self.models.read().get(name).cloned().unwrap_or_default()
    }

    pub fn versions(&self, name: &str) -> Vec<String> {
        self.versions_of(name).iter().filter_map(|model| model.version.clone()).collect()
    }

    /// With no version, the default one.
    pub fn get(&self, name: &str, version: Option<&str>) -> Result<Arc<Model>> {
        let found = {
            let models = self.models.read();
            let renamed = || models.values().find(|versions| versions[0].also_goes_by(name));
            models.get(name).or_else(renamed).map(|versions| choose_version(versions, version))
        };
        found.unwrap_or_else(|| Err(self.no_model(name, "")))
    }

    /// As [`Self::get`], but also by alias, and `None` if no model goes by this name.
    pub fn find(&self, name: &str, version: Option<&str>) -> Result<Option<Arc<Model>>> {
        let has_alias = |model: &Arc<Model>| {
            model.alias.as_deref().is_some_and(|alias| alias == name || hub_id(alias) == Some(name))
                && !model.takes_tensors()
                || model.also_goes_by(name)
        };
        let models = self.models.read();
        let aliased = || models.values().find(|versions| versions.last().is_some_and(has_alias));
        let versions = models.get(name).or_else(aliased);
        versions.map(|versions| choose_version(versions, version)).transpose()
    }

    fn no_model(&self, name: &str, more: &str) -> Error {
        let names = or_none(some_of(&self.names()));
        let message = format!("there is no model {}; the server has {names}{more}", quoted(name));
        Error::new(Kind::NotFound, message)
    }

    /// Whether a model other than one of that name has an adapter of that name.
    fn is_adapter(&self, name: &str) -> bool {
        let others = self.all().into_iter().filter(|model| model.name != name);
        others.filter_map(|model| model.adapters.clone()).any(|adapters| adapters.knows(name))
    }

    /// Whether it names a model or a known adapter. Health needs no API key, so this loads nothing.
    pub fn check_known(&self, name: &str, version: Option<&str>) -> Result<()> {
        let model = match self.get(name, version) {
            Ok(model) => model,
            Err(_) if self.is_adapter(name) => return Ok(()),
            // Its message names the other models.
            Err(_) if self.loader.settings.api_key.is_some() => {
                let message = format!("there is no such model or version as {}", quoted(name));
                return Err(Error::new(Kind::NotFound, message));
            }
            Err(error) => return Err(error),
        };
        model.services.raw.iter().try_for_each(|service| service.ready())?;
        model.hooks.iter().try_for_each(|hooks| hooks.ready())?;
        let mut steps = model.graph().into_iter().flat_map(|graph| &graph.steps);
        let Some(step) = steps.find(|step| !self.has(&step.model)) else { return Ok(()) };
        Err(Error::new(Kind::Unavailable, format!("its model {} is not loaded", step.model)))
    }

    /// The model that has an adapter of this name. Finding out may take a load.
    pub async fn base_of(&self, adapter: &str, version: Option<&str>) -> Result<Arc<Model>> {
        let with_adapters = |name: String| {
            let model = self.get(&name, version).ok()?;
            Some((model.adapters.clone()?, model))
        };
        let mut bases: Vec<_> = self.names().into_iter().filter_map(with_adapters).collect();
        let has_any = bases.iter().any(|(adapters, _)| adapters.may_have_any());
        bases.sort_by_key(|(adapters, model)| {
            (!adapters.knows(adapter), Some(&model.name) != self.default.as_ref())
        });
        for (adapters, model) in bases {
            if adapters.exists(adapter).await? {
                return Ok(model);
            }
        }
        Err(self.no_model(adapter, if has_any { ", and no adapter of that name" } else { "" }))
    }

    pub fn is_default(&self, model: &Model) -> bool {
        self.default.as_ref() == Some(&model.name)
    }

    pub fn has_default(&self) -> bool {
        self.default.is_some()
    }

    /// The model for a request that names none.
    pub fn default_model(&self) -> Result<Arc<Model>> {
        let problem = match &self.default {
            Some(name) => return self.get(name, None),
            None if self.loader.settings.multi_model => "this is a multi-model server".to_owned(),
            None => format!("there are several models: {}", listed(self.names())),
        };
        Err(bad_input!(
            "{problem}; name one in the body's model or in X-Amzn-SageMaker-Target-Model, or set --default-model"
        ))
    }
}

fn choose_version(versions: &[Arc<Model>], version: Option<&str>) -> Result<Arc<Model>> {
    let found =
        versions.iter().rfind(|model| version.is_none() || model.version.as_deref() == version);
    found.cloned().ok_or_else(|| {
        let name = &versions[0].name;
        let wanted = quoted(version.unwrap_or_default());
        let others = or_none(listed(versions.iter().flat_map(|model| &model.version)));
        Error::new(Kind::NotFound, format!("model {name} has no version {wanted}; it has {others}"))
    })
}

fn hub_id(source: &str) -> Option<&str> {
    source.strip_prefix("hf://")?.split(['@', ':']).next()
}

fn or_none(names: String) -> String {
    if names.is_empty() { "none".to_owned() } else { names }
}

//! Which models are loaded, and under what names.

pub mod access;
mod adapters;
mod changes;
mod checkpoints;
mod code;
mod discover;
mod found;
mod index;
mod load;
mod locate;
mod memory;
mod placement;
mod python;
pub mod sample;
mod scripts;
mod start;
mod torchserve;
mod waiting;
mod workflows;

use std::{collections::BTreeMap, ops::Bound, path::PathBuf, sync::Arc};

pub use adapters::{Adapters, Registration};
pub use index::Listing;
pub use memory::resident_memory;
use parking_lot::RwLock;
pub use start::load_all;
pub use waiting::blocking;

use crate::{
    config::{ModelSettings, Models, Settings, Size},
    error::{Error, Kind, Result, listed, quoted, some_of},
    metrics::ModelMetrics,
    servable::Servable,
    store::Store,
};

/// One version of a model, ready to answer. It is freed when its last request has ended.
pub struct Model {
    pub name: String,
    pub version: Option<String>,
    /// Its Hub id or its path, which OpenAI clients of other servers use as its name.
    pub alias: Option<String>,
    pub kind: Models,
    pub file: PathBuf,
    /// Those whose settings and files apply to it, strongest first.
    pub folders: Vec<PathBuf>,
    pub settings: ModelSettings,
    pub metrics: Arc<ModelMetrics>,
    pub servable: Box<dyn Servable>,
    /// `None` for a kind of model that cannot have any.
    pub adapters: Option<Arc<Adapters>>,
    origin: locate::Origin,
    pub placement: placement::Placement,
    /// One for each of its shards and replicas.
    pub shares: Vec<memory::Share>,
    /// Keeps the cached files in place, since an evicted adapter is read from them again.
    _files: Arc<Store>,
}

impl Model {
    pub fn url(&self) -> String {
        self.origin.url.clone().unwrap_or_else(|| self.file.display().to_string())
    }
}

/// A model, and the adapter whose name stood for it.
pub type Resolved = (Arc<Model>, Option<String>);

pub struct Registry {
    /// Each model's versions, lowest first, and never none.
    models: RwLock<BTreeMap<String, Vec<Arc<Model>>>>,
    default: Option<String>,
    /// The server's source is a folder of models, and not itself one.
    has_repository: bool,
    loader: load::Loader,
    changes: changes::Changes,
}

impl Registry {
    fn new(loader: load::Loader, loaded: Vec<Arc<Model>>, default: Option<String>) -> Arc<Self> {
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
            changes: changes::Changes::new(),
        })
    }

    pub fn request_memory(&self, settings: &Settings) -> Size {
        settings.request_memory.unwrap_or_else(|| self.loader.budget.for_requests())
    }

    pub fn names(&self) -> Vec<String> {
        self.models.read().keys().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Model>> {
        self.models.read().values().flatten().cloned().collect()
    }

    /// Each model's highest version.
    pub fn latest(&self) -> Vec<Arc<Model>> {
        self.page("", usize::MAX)
    }

    /// The same, in order of name, after `after`.
    pub fn page(&self, after: &str, limit: usize) -> Vec<Arc<Model>> {
        let models = self.models.read();
        let rest = models.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        rest.filter_map(|(_, versions)| versions.last().cloned()).take(limit).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.models.read().contains_key(name)
    }

    fn versions_of(&self, name: &str) -> Vec<Arc<Model>> {
        self.models.read().get(name).cloned().unwrap_or_default()
    }

    pub fn versions(&self, name: &str) -> Vec<String> {
        self.versions_of(name).iter().filter_map(|model| model.version.clone()).collect()
    }

    /// With no version, the highest.
    pub fn get(&self, name: &str, version: Option<&str>) -> Result<Arc<Model>> {
        let found = self.models.read().get(name).map(|versions| {
            versions
                .iter()
                .rfind(|model| version.is_none() || model.version.as_deref() == version)
                .cloned()
        });
        let or_none = |names: String| if names.is_empty() { "none".to_owned() } else { names };
        let message = match found {
            Some(Some(model)) => return Ok(model),
            Some(None) => {
                let (version, others) =
                    (quoted(version.unwrap_or_default()), listed(self.versions(name)));
                format!("model {name} has no version {version}; it has {}", or_none(others))
            }
            None => format!(
                "there is no model {}; the server has {}",
                quoted(name),
                or_none(some_of(&self.names()))
            ),
        };
        Err(Error::new(Kind::NotFound, message))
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
            Err(error) => return self.is_adapter(name).then_some(()).ok_or(error),
        };
        let mut steps = model.servable.graph().into_iter().flat_map(|graph| &graph.steps);
        match steps.find(|step| !self.has(&step.model)) {
            Some(step) => Err(Error::new(
                Kind::Unavailable,
                format!("its model {} is not loaded", step.model),
            )),
            None => Ok(()),
        }
    }

    /// The model that `name` stands for, and the adapter if it is an adapter's name.
    pub async fn resolve(&self, name: &str, version: Option<&str>) -> Result<Resolved> {
        let has_alias = |model: &Arc<Model>| {
            model.kind != Models::Tensors && model.alias.as_deref() == Some(name)
        };
        let aliased =
            (!self.has(name)).then(|| self.latest().into_iter().find(has_alias)).flatten();
        let own = aliased.as_ref().map_or(name, |model| &model.name);
        let unknown = match self.get(own, version) {
            Err(error) if !self.has(own) => error,
            found => return found.map(|model| (model, None)),
        };
        let with_adapters = |name: String| {
            let model = self.get(&name, version).ok()?;
            Some((model.adapters.clone()?, model))
        };
        let mut bases: Vec<_> = self.names().into_iter().filter_map(with_adapters).collect();
        let has_any = bases.iter().any(|(adapters, _)| adapters.may_have_any());
        bases.sort_by_key(|(adapters, model)| {
            (!adapters.knows(name), Some(&model.name) != self.default.as_ref())
        });
        for (adapters, model) in bases {
            if adapters.exists(name).await? {
                return Ok((model, Some(name.to_owned())));
            }
        }
        Err(Error::new(
            unknown.kind,
            unknown.message + if has_any { ", and no adapter of that name" } else { "" },
        ))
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
        Err(Error::bad_input(format!(
            "{problem}; name one in X-Amzn-SageMaker-Target-Model, or set --default-model"
        )))
    }
}

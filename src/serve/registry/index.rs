//! What the server's source holds, and the state of each model.

use std::collections::{BTreeMap, BTreeSet};

use berth_core::error::{Kind, Result};
use berth_store::archive_stem;

use super::{
    Registry,
    changes::Change,
    discover::may_name_a_model,
    locate,
    waiting::{blocking, within},
};

pub struct Listing {
    pub name: String,
    pub version: Option<String>,
    /// As Triton names it.
    pub state: &'static str,
    pub reason: String,
}

impl Registry {
    /// The names of the subfolders and archives that may be models.
    pub(super) async fn repository(&self) -> Result<BTreeSet<String>> {
        let (settings, store) = (&self.loader.settings, self.loader.store.fork());
        let is_folder = |source: &String| {
            self.has_repository && archive_stem(source).is_none() && !source.starts_with("hf://")
        };
        let Some(source) = locate::server_source(settings).filter(is_folder) else {
            return Ok(BTreeSet::new());
        };
        let listing = blocking(move || store.children(&source));
        let children = within(&settings.usual.request_timeout, "listing the source", listing).await;
        let children = children.map_err(|error| error.with_kind(Kind::Unavailable))?;
        let names =
            children.iter().filter_map(|child| child.strip_suffix('/').or(archive_stem(child)));
        Ok(names.filter(|name| may_name_a_model(name)).map(str::to_owned).collect())
    }

    /// In order of name and version.
    pub async fn index(&self, only_ready: bool) -> Result<Vec<Listing>> {
        let mut others = if only_ready { BTreeSet::new() } else { self.repository().await? };
        let (loaded, absent) = (self.all(), self.changes.absent.lock().clone());
        let origins = loaded
            .iter()
            .map(|model| &model.origin)
            .chain(absent.values().map(|(origin, _)| origin));
        for entry in origins.filter_map(|origin| origin.entry.as_ref()) {
            others.remove(entry);
        }
        let mut states: BTreeMap<_, _> = others
            .into_iter()
            .map(|name| (name, ("UNAVAILABLE", "not loaded".to_owned())))
            .collect();
        states
            .extend(absent.into_iter().map(|(name, (_, reason))| (name, ("UNAVAILABLE", reason))));
        states.extend(self.changes.under_way.lock().iter().map(|(name, change)| {
            let state = match change {
                Change::Loading => "LOADING",
                Change::Unloading => "UNLOADING",
            };
            (name.clone(), (state, String::new()))
        }));
        let mut index = Vec::new();
        for model in loaded {
            states.remove(&model.name);
            index.push(Listing {
                name: model.name.clone(),
                version: model.version.clone(),
                state: "READY",
                reason: String::new(),
            });
        }
        let rest = states.into_iter().filter(|_| !only_ready);
        index.extend(rest.map(|(name, (state, reason))| Listing {
            name,
            version: None,
            state,
            reason,
        }));
        index.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(index)
    }
}

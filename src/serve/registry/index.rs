//! What the server's source holds, and the state of each model.

use std::collections::{BTreeMap, BTreeSet};

use berth_core::error::{Kind, Result};
use berth_store::archive_stem;

use super::{Registry, folder::may_name_a_model, locate, policy::Change, waiting::within};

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
        let settings = &self.loader.settings;
        let mut store = self.loader.store.fork();
        let is_folder = |source: &String| {
            self.has_repository && archive_stem(source).is_none() && !source.starts_with("hf://")
        };
        let Some(source) = locate::server_source(settings).filter(is_folder) else {
            return Ok(BTreeSet::new());
        };
        let listing = store.off_thread(move |store| store.children(&source));
        let children = within(&settings.usual.request_timeout, "listing the source", listing).await;
        let children = children.map_err(|error| error.with_kind(Kind::Unavailable))?;
        let names =
            children.iter().filter_map(|child| child.strip_suffix('/').or(archive_stem(child)));
        Ok(names.filter(|name| may_name_a_model(name)).map(str::to_owned).collect())
    }

    /// In order of name and version.
    pub async fn index(&self, only_ready: bool) -> Result<Vec<Listing>> {
        let mut others = if only_ready { BTreeSet::new() } else { self.repository().await? };
        let loaded = self.all();
        let absent = self.changes.absent.lock().clone();
        let origins = absent.values().map(|(origin, _)| origin);
        let origins = origins.chain(loaded.iter().map(|model| &model.origin));
        for entry in origins.filter_map(|origin| origin.entry.as_ref()) {
            others.remove(entry);
        }
        let mut unready = BTreeMap::new();
        let mut note = |name: String, state: &'static str, reason: String| {
            unready.insert(name.clone(), Listing { name, version: None, state, reason });
        };
        for name in others {
            note(name, "UNAVAILABLE", "not loaded".to_owned());
        }
        for (name, (_, reason)) in absent {
            note(name, "UNAVAILABLE", reason);
        }
        for (name, change) in self.changes.policy.lock().under_way() {
            let state = if *change == Change::Load { "LOADING" } else { "UNLOADING" };
            note(name.to_owned(), state, String::new());
        }
        let mut index = Vec::new();
        for model in loaded {
            unready.remove(&model.name);
            let name = model.name.clone();
            let version = model.version.clone();
            index.push(Listing { name, version, state: "READY", reason: String::new() });
        }
        index.extend(unready.into_values().filter(|_| !only_ready));
        index.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(index)
    }
}

//! Loading, reloading and unloading while the server runs.

use std::sync::Arc;

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result, listed, quoted},
};
use berth_store::{MAX_NAME_LENGTH, is_entry_name};
use futures_util::future::join_all;

use super::{
    Model, Registry, access,
    found::Found,
    load::Wanted,
    locate::{self, Origin},
    memory::Share,
    policy::Change,
    waiting::within,
};

impl Registry {
    /// Loads a model under a name that is free.
    pub async fn add(self: &Arc<Self>, name: &str, url: String) -> Result<()> {
        if !is_entry_name(name) {
            let rule = format!(
                "1 to {MAX_NAME_LENGTH} bytes, with no slash, control character or leading dot"
            );
            bail!("a model's name has {rule}");
        }
        self.change(name, Change::Load, async |registry, name| {
            if registry.has(&name) {
                let message = format!("model {} is already loaded", quoted(&name));
                return Err(Error::new(Kind::Conflict, message));
            }
            registry.replace(&name, Origin { url: Some(url), ..Origin::default() }).await
        })
        .await
    }

    /// Loads a model of the server's source, or reads a loaded one again. The old one serves until
    /// the new one is warm, and stays if that fails.
    pub async fn load(self: &Arc<Self>, name: &str) -> Result<()> {
        self.change(name, Change::Load, async |registry, name| {
            let origin = registry.origin_of(&name).await?;
            let outcome = registry.replace(&name, origin.clone()).await;
            if let Some(error) = outcome.as_ref().err().filter(|_| !registry.has(&name)) {
                registry.changes.absent.lock().insert(name, (origin, error.to_string()));
            }
            outcome
        })
        .await
    }

    /// Ends once the model's requests have, and its memory is free.
    pub async fn unload(self: &Arc<Self>, name: &str) -> Result<()> {
        self.change(name, Change::Unload, async |registry, name| {
            let origin = registry.get(&name, None)?.origin.clone();
            if origin.url.is_none() {
                registry.changes.absent.lock().insert(name.clone(), (origin, "unloaded".into()));
            }
            let turn = registry.changes.take_turn(&name, Change::Remove).await?;
            let old = registry.models.write().remove(&name);
            drop(turn);
            drain(old.unwrap_or_default()).await;
            tracing::info!(model = name, "unloaded");
            Ok(())
        })
        .await
    }

    async fn change<F: Future<Output = Result<()>> + Send>(
        self: &Arc<Self>,
        name: &str,
        change: Change,
        work: impl FnOnce(Arc<Self>, String) -> F + Send + 'static,
    ) -> Result<()> {
        let registry = self.clone();
        let name = name.to_owned();
        let task = self.changes.runtime.spawn(async move {
            let turn = registry.changes.take_turn(&name, change).await?;
            turn.claim(&name)?;
            let outcome = work(registry.clone(), name.clone()).await;
            registry.loader.budget.review();
            outcome
        });
        task.await.map_err(|_| Error::internal("the change ended in a panic"))?
    }

    async fn origin_of(&self, name: &str) -> Result<Origin> {
        let unknown = match self.get(name, None) {
            Ok(model) => return Ok(model.origin.clone()),
            Err(error) => error,
        };
        let remembered = self.changes.absent.lock().get(name).map(|(origin, _)| origin.clone());
        match remembered {
            Some(origin) => Ok(origin),
            None if self.repository().await?.contains(name) => {
                access::confine_entry(name, &self.loader.settings)?;
                Ok(Origin { entry: Some(name.to_owned()), ..Origin::default() })
            }
            None => Err(Error::new(
                unknown.kind,
                format!("{unknown}, and its source holds no other of that name"),
            )),
        }
    }

    /// Load, warm, switch, drain.
    async fn replace(&self, name: &str, origin: Origin) -> Result<()> {
        let old = self.versions_of(name);
        if old.is_empty() && self.is_adapter(name) {
            bail!("{} is the name of an adapter", quoted(name));
        }
        let new = self.load_versions(name, origin, &old).await?;
        let turn = self.changes.take_turn(name, Change::Switch).await?;
        let timeout = &self.loader.settings.usual.load_timeout;
        within(timeout, "loading its adapters", self.replay(name, &new)).await?;
        self.models.write().insert(name.to_owned(), new);
        self.changes.absent.lock().remove(name);
        drop(turn);
        drain(old).await;
        Ok(())
    }

    async fn load_versions(
        &self,
        name: &str,
        origin: Origin,
        old: &[Arc<Model>],
    ) -> Result<Vec<Arc<Model>>> {
        let _turn = self.changes.loads.acquire().await;
        let settings = self.loader.settings.clone();
        let mut store = self.loader.store.fork();
        let from = origin.clone();
        let fetching = store.off_thread(move |store| {
            let guard = |source: &str| access::confine_pointer(source, &from, &settings);
            match &from.url {
                Some(url) => locate::locate_at(url, &settings, store, &guard),
                None => locate::locate(&settings, store, from.entry.as_deref(), &guard),
            }
        });
        let timeout = &self.loader.settings.usual.load_timeout;
        let mut found = within(timeout, "fetching the model", fetching).await?;
        found.retain(|model| !origin.has_siblings || model.steps.iter().any(|step| step == name));
        check_is_one_model(&found, name)?;
        let want = |found| Wanted { found, name: name.to_owned(), origin: origin.clone() };
        let wanted = found.into_iter().map(want).collect();
        let shares: Vec<_> = old.iter().flat_map(|model| model.shares.clone()).collect();
        let others = self.all().into_iter().filter(|model| model.name != name).collect();
        self.loader.load(wanted, store, others, Some(&shares)).await
    }
}

fn check_is_one_model(found: &[Found], name: &str) -> Result<()> {
    let is_repeated = |(index, model): (usize, &Found)| {
        let mut earlier = found[..index].iter();
        earlier.any(|other| other.name != model.name || other.version == model.version)
    };
    if found.is_empty() {
        bail!("model {name:?} is no longer in its source");
    }
    if found.iter().enumerate().any(is_repeated) {
        return Err(bad_input!("the source of model {name:?} holds several models")
            .advise(listed(found.iter().map(|model| model.file.display()))));
    }
    Ok(())
}

/// Waits for the memory of models that no new request can reach.
async fn drain(models: Vec<Arc<Model>>) {
    let Some(last) = models.last() else { return };
    let name = last.name.clone();
    let longest = last.settings.request_timeout.value * 2;
    let returns: Vec<_> =
        models.into_iter().flat_map(|model| model.shares.clone()).map(Share::returned).collect();
    if tokio::time::timeout(longest, join_all(returns)).await.is_err() {
        tracing::warn!(
            model = name,
            "a request outlasts its deadline, and holds the old model until it ends"
        );
    }
}

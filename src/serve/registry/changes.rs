//! Loading, reloading and unloading while the server runs.

use std::sync::Arc;

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result, listed, quoted},
};
use berth_store::{MAX_NAME_LENGTH, Store, is_entry_name};
use futures_util::future::{BoxFuture, join_all};

use super::{
    Model, Registry, access,
    found::Found,
    locate::{self, Origin},
    memory::Share,
    plan::Wanted,
    policy::Change,
    waiting::within,
};

impl Registry {
    /// Loads a model under a name that is free.
    pub async fn add(self: &Arc<Self>, name: &str, url: String) -> Result<()> {
        check_name(name)?;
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

    pub(super) async fn change<F: Future<Output = Result<()>> + Send>(
        self: &Arc<Self>,
        name: &str,
        change: Change,
        work: impl FnOnce(Arc<Self>, String) -> F + Send + 'static,
    ) -> Result<()> {
        let registry = self.clone();
        let name = self.get(name, None).map_or(name.to_owned(), |model| model.name.clone());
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
            Ok(model)
                if self
                    .versions_of(name)
                    .iter()
                    .any(|other| other.origin.url != model.origin.url) =>
            {
                let message = "its versions come from several sources; register each again";
                return Err(Error::new(Kind::Conflict, message));
            }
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
    async fn replace(self: &Arc<Self>, name: &str, origin: Origin) -> Result<()> {
        let old = self.versions_of(name);
        let (found, store) = self.fetch(&origin).await?;
        self.load_members(&found).await?;
        let new = self.load_found(name, origin, found, store, &old).await?;
        self.switch(name, new, |all, new| *all = new).await?;
        drain(old).await;
        Ok(())
    }

    /// Triton loads an ensemble's models with it.
    fn load_members<'a>(self: &'a Arc<Self>, found: &'a [Found]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let graphs =
                found.iter().filter_map(|model| model.triton.as_ref().and(model.graph.as_ref()));
            for name in
                Vec::from_iter(graphs.flat_map(|graph| &graph.steps).map(|step| &step.model))
            {
                // Waiting for one that is under way could close a cycle.
                let is_under_way =
                    self.changes.policy.lock().under_way().any(|(other, _)| other == name);
                if !self.has(name) && !is_under_way {
                    self.load(name).await?;
                }
            }
            Ok(())
        })
    }

    /// `place` puts the new versions among those that there are.
    pub(super) async fn switch(
        &self,
        name: &str,
        new: Vec<Arc<Model>>,
        place: impl FnOnce(&mut Vec<Arc<Model>>, Vec<Arc<Model>>),
    ) -> Result<()> {
        let _turn = self.changes.take_turn(name, Change::Switch).await?;
        let timeout = &self.loader.settings.usual.load_timeout;
        within(timeout, "loading its adapters", self.replay(name, &new)).await?;
        place(self.models.write().entry(name.to_owned()).or_default(), new);
        self.changes.absent.lock().remove(name);
        Ok(())
    }

    /// The store holds their files.
    pub(super) async fn fetch(&self, origin: &Origin) -> Result<(Vec<Found>, Store)> {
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
        Ok((within(timeout, "fetching the model", fetching).await?, store))
    }

    /// They are to replace `old`.
    pub(super) async fn load_found(
        &self,
        name: &str,
        origin: Origin,
        mut found: Vec<Found>,
        store: Store,
        old: &[Arc<Model>],
    ) -> Result<Vec<Arc<Model>>> {
        if !self.has(name) && self.is_adapter(name) {
            bail!("{} is the name of an adapter", quoted(name));
        }
        let _turn = self.changes.loads.acquire().await;
        found.retain(|model| !origin.has_siblings || model.steps.iter().any(|step| step == name));
        check_is_one_model(&found, name)?;
        let want = |found| Wanted { found, name: name.to_owned(), origin: origin.clone() };
        let wanted = found.into_iter().map(want).collect();
        let shares: Vec<_> = old.iter().flat_map(|model| model.shares.clone()).collect();
        let others = self.all().into_iter().filter(|model| model.name != name).collect();
        let new = self.loader.load(wanted, store, others, Some(&shares)).await?;
        self.examine(&new).await.map(|()| new)
    }
}

pub(super) fn check_name(name: &str) -> Result<()> {
    if !is_entry_name(name) {
        let rule = format!(
            "1 to {MAX_NAME_LENGTH} bytes, with no slash, control character or leading dot"
        );
        bail!("a model's name has {rule}");
    }
    Ok(())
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
pub(super) async fn drain(models: Vec<Arc<Model>>) {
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

//! One model's adapters: which names exist, where each comes from, and loading on first use.

mod loading;
mod overview;
mod residency;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use berth_checkpoint::adapter::CONFIG_FILE;
use berth_config::AdapterSettings;
use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result, quoted},
    units::Size,
};
use berth_runtime::{AdapterLoader, metrics::AdapterMetrics, service::Adapter};
use berth_store::{MAX_NAME_LENGTH, Store, is_entry_name, local_path};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use residency::{AdapterPermit, Residency};
use tokio::{sync::Semaphore, task};

use super::hooks::Launcher;

/// How long a missing or refused adapter is not looked for again.
const REMEMBER_FAILURE: Duration = Duration::from_secs(5);
/// A load outlasts two such looks, so that a caller who tries again at once loses nothing.
const LOOK_FOR_CALLERS: Duration = Duration::from_secs(1);
const LOADS_AT_ONCE: usize = 4;
/// Callers choose the names, so each collection of them needs a bound.
const MAX_PENDING: usize = 4096;
const MAX_NAMES: usize = 100_000;

#[derive(Debug, Clone)]
pub struct Registration {
    pub source: String,
    pub preload: bool,
    pub pin: bool,
}

#[derive(Clone)]
struct Load {
    /// So that a load can tell when it has been disowned.
    task: task::Id,
    outcome: Shared<BoxFuture<'static, Result<Arc<Adapter>>>>,
    /// Each request that waits has a clone.
    interest: Arc<()>,
}

struct State {
    registered: BTreeMap<String, Registration>,
    /// The names seen under the source. It is for listings, and never decides a 404.
    listed: BTreeSet<String>,
    resident: Residency,
    loading: HashMap<String, Load>,
    failed: HashMap<String, (Instant, Error)>,
}

impl State {
    /// Whoever asks from now on gets nothing that came from the name's earlier source.
    fn forget(&mut self, name: &str) {
        self.loading.remove(name);
        self.failed.remove(name);
        self.resident.remove(name);
    }

    /// Whether the name's load is the task that asks.
    fn is_current(&self, name: &str) -> bool {
        self.loading.get(name).is_some_and(|load| load.task == task::id())
    }

    fn make_room(&mut self, name: &str, bytes: u64) -> Result<Option<AdapterPermit>> {
        let is_pinned = |name: &str| self.registered.get(name).is_some_and(|known| known.pin);
        self.resident.make_room(name, bytes, is_pinned)
    }
}

pub struct Adapters {
    /// The adapter that was given as the model, under the model's name.
    pub default_name: Option<String>,
    /// The folder or prefix whose adapters load on first use.
    source: Option<String>,
    loader: AdapterLoader,
    launcher: Launcher,
    /// Set once one has had hooks, or could be loaded with them by a request.
    may_have_hooks: AtomicBool,
    store: Store,
    metrics: Arc<AdapterMetrics>,
    state: Mutex<State>,
    loads: Semaphore,
    /// The sources that the model's files and settings bring, by name.
    own: BTreeMap<String, String>,
    /// Loads run here, since several requests may wait for one.
    runtime: tokio::runtime::Handle,
}

fn unknown(name: &str) -> Error {
    Error::new(Kind::NotFound, format!("there is no adapter {}", quoted(name)))
}

impl Adapters {
    pub(super) async fn open(
        (loader, launcher): (AdapterLoader, Launcher),
        store: Store,
        settings: AdapterSettings,
        memory: Size,
        default_name: Option<String>,
        own: BTreeMap<String, String>,
        metrics: Arc<AdapterMetrics>,
    ) -> Result<Arc<Self>> {
        let mut listed = BTreeSet::new();
        if let Some(source) = settings.source.clone() {
            let mut store = store.fork();
            let what = format!("cannot list the adapters in {source}");
            if local_path(&source).is_some_and(|folder| folder.join(CONFIG_FILE).exists()) {
                let message =
                    format!("{source} is one adapter, and --adapters takes a folder of them");
                let advice = format!("use --adapter NAME={source}");
                return Err(Error::bad_input(message).advise(advice));
            }
            let names = store.off_thread(move |store| store.children(&source)).await;
            let names = names.map_err(|error| error.under(what))?;
            let folders = names.iter().filter_map(|name| name.strip_suffix('/'));
            listed.extend(folders.filter(|name| is_entry_name(name)).map(str::to_owned));
            tracing::info!(source = settings.source, count = listed.len(), "adapters listed");
        }
        let state = State {
            registered: BTreeMap::new(),
            listed,
            resident: Residency::new(settings.max_count, memory, metrics.clone()),
            loading: HashMap::new(),
            failed: HashMap::new(),
        };
        let adapters = Arc::new(Self {
            default_name,
            may_have_hooks: AtomicBool::new(
                settings.source.is_some() && launcher.server.trusts_remote_code,
            ),
            source: settings.source,
            loader,
            launcher,
            store,
            metrics,
            state: Mutex::new(state),
            loads: Semaphore::new(LOADS_AT_ONCE),
            own,
            runtime: tokio::runtime::Handle::current(),
        });
        tokio::spawn(Self::keep_fresh(Arc::downgrade(&adapters), settings.refresh));
        Ok(adapters)
    }

    /// Whether any name could be an adapter's.
    pub fn may_have_any(&self) -> bool {
        self.source.is_some()
            || self
                .state
                .lock()
                .registered
                .keys()
                .any(|name| Some(name) != self.default_name.as_ref())
    }

    pub fn may_have_hooks(&self) -> bool {
        self.may_have_hooks.load(Relaxed)
    }

    pub(super) fn came_at_start(&self, name: &str) -> bool {
        self.own.contains_key(name)
    }

    /// The names of those in memory.
    pub fn resident(&self) -> Vec<String> {
        let state = self.state.lock();
        Vec::from_iter(BTreeSet::from_iter(state.resident.all().map(|(name, _)| name.clone())))
    }

    pub fn knows(&self, name: &str) -> bool {
        let state = self.state.lock();
        state.registered.contains_key(name) || state.listed.contains(name)
    }

    /// Asks the source about a name that is not known yet, by loading it.
    pub async fn exists(self: &Arc<Self>, name: &str) -> Result<bool> {
        if self.knows(name) {
            return Ok(true);
        }
        match self.get(name).await {
            Err(error) if error.kind == Kind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// In order of name, after `after`.
    pub fn list(&self, after: &str, limit: usize) -> Vec<(String, Registration)> {
        let state = self.state.lock();
        let names = state.registered.keys().chain(&state.listed);
        let names =
            names.filter(|name| name.as_str() > after && Some(*name) != self.default_name.as_ref());
        let page = BTreeSet::from_iter(names).into_iter().take(limit);
        page.filter_map(|name| Some((name.clone(), self.registration(&state, name)?))).collect()
    }

    pub async fn describe(self: &Arc<Self>, name: &str) -> Result<Registration> {
        let exists = self.exists(name).await?;
        self.registration(&self.state.lock(), name).filter(|_| exists).ok_or_else(|| unknown(name))
    }

    pub(super) fn source_of(&self, name: &str) -> Option<String> {
        self.registration(&self.state.lock(), name).map(|known| known.source)
    }

    fn registration(&self, state: &State, name: &str) -> Option<Registration> {
        state.registered.get(name).cloned().or_else(|| {
            let folder = self.source.as_ref().filter(|_| is_entry_name(name))?;
            let source = format!("{}/{name}/", folder.trim_end_matches('/'));
            Some(Registration { source, preload: false, pin: false })
        })
    }

    /// A volume that has gone must not look like deleted adapters.
    fn check_source_is_there(&self) -> Result<()> {
        let folder = self.source.as_deref().and_then(local_path);
        let Some(gone) = folder.filter(|folder| !folder.exists()) else { return Ok(()) };
        Err(Error::new(Kind::Unavailable, format!("{} is missing", gone.display())))
    }

    /// Callers that want the same cold adapter share one load.
    pub async fn get(self: &Arc<Self>, name: &str) -> Result<Arc<Adapter>> {
        let load = {
            let mut state = self.state.lock();
            if let Some(adapter) = state.resident.touch(name) {
                return Ok(adapter);
            }
            if let Some((_, error)) =
                state.failed.get(name).filter(|(at, _)| at.elapsed() < REMEMBER_FAILURE)
            {
                return Err(error.clone());
            }
            let source = self.registration(&state, name).ok_or_else(|| unknown(name))?.source;
            if state.loading.len() >= MAX_PENDING && !state.loading.contains_key(name) {
                return Err(Error::new(Kind::Unavailable, "too many adapters wait to be loaded"));
            }
            let start = || {
                let interest = Arc::new(());
                let load =
                    self.clone().load_on_demand(name.to_owned(), source, Arc::downgrade(&interest));
                let task = self.runtime.spawn(load);
                let panicked = Err(Error::internal("loading ended in a panic"));
                let id = task.id();
                let outcome = task.map(|done| done.unwrap_or(panicked)).boxed().shared();
                Load { task: id, outcome, interest }
            };
            state.loading.entry(name.to_owned()).or_insert_with(start).clone()
        };
        let _interest = load.interest;
        load.outcome.await
    }

    /// Ends once no request has waited for this task's load for a while, and disowns it.
    async fn abandoned(&self, name: &str, interest: &Weak<()>) -> Error {
        let mut was_wanted = true;
        loop {
            tokio::time::sleep(LOOK_FOR_CALLERS).await;
            let mut state = self.state.lock();
            let is_current = state.is_current(name);
            let is_wanted = interest.strong_count() > usize::from(is_current);
            if !is_wanted && !was_wanted {
                if is_current {
                    state.loading.remove(name);
                }
                return Error::new(Kind::Deadline, "nobody waits for the adapter any more");
            }
            was_wanted = is_wanted;
        }
    }

    async fn load_on_demand(
        self: Arc<Self>,
        name: String,
        source: String,
        interest: Weak<()>,
    ) -> Result<Arc<Adapter>> {
        let loaded = tokio::select! {
            loaded = self.load(&name, &source) => loaded,
            error = self.abandoned(&name, &interest) => Err(error),
        };
        let mut state = self.state.lock();
        let is_current = state.is_current(&name);
        if is_current {
            state.loading.remove(&name);
        }
        let is_registered = state.registered.contains_key(&name);
        let error = match loaded {
            Ok(resident) => {
                let adapter = resident.adapter.clone();
                if is_current {
                    state.resident.insert(&name, resident);
                }
                if is_current && !is_registered && state.listed.len() < MAX_NAMES {
                    state.listed.insert(name);
                }
                return Ok(adapter);
            }
            Err(error) if error.kind == Kind::NotFound && !is_registered => {
                self.check_source_is_there()?;
                state.listed.remove(&name);
                unknown(&name)
            }
            // Whoever asks for a stored adapter is not to blame for what is in it.
            Err(error) if matches!(error.kind, Kind::NotFound | Kind::BadInput) => {
                error.with_kind(Kind::Internal)
            }
            Err(passing) => return Err(passing),
        };
        state.failed.retain(|_, (at, _)| at.elapsed() < REMEMBER_FAILURE);
        if is_current && state.failed.len() < MAX_PENDING {
            state.failed.insert(name, (Instant::now(), error.clone()));
        }
        Err(error)
    }

    /// The old version serves until the new one is loaded, and stays if that fails.
    pub(super) async fn register(&self, name: &str, registration: Registration) -> Result<()> {
        if name.len() > MAX_NAME_LENGTH || name.contains(char::is_control) || name.trim() != name {
            let rule = format!(
                "at most {MAX_NAME_LENGTH} bytes, with no control characters or outer spaces"
            );
            bail!("an adapter's name has {rule}");
        }
        if registration.pin && !registration.preload {
            bail!("a pinned adapter must be preloaded");
        }
        if self.state.lock().registered.len() >= MAX_NAMES {
            let message = format!("at most {MAX_NAMES} adapters can be registered");
            return Err(Error::new(Kind::OutOfMemory, message));
        }
        let source = &registration.source;
        let resident = if registration.preload {
            self.load(name, source).await.map(Some)
        } else if self.stamp_of(source).await?.is_some() {
            self.may_have_hooks.store(true, Relaxed);
            Ok(None)
        } else {
            Err(bad_input!("there is no adapter in {source}"))
        };
        let resident = resident.map_err(|error| match error.kind {
            Kind::NotFound => error.with_kind(Kind::BadInput),
            _ => error,
        })?;
        let mut state = self.state.lock();
        state.forget(name);
        state.registered.insert(name.to_owned(), registration);
        resident.into_iter().for_each(|resident| state.resident.insert(name, resident));
        Ok(())
    }

    /// Requests that have it finish with it. One under the source comes back on its next use.
    pub(super) fn unregister(&self, name: &str) -> Result<()> {
        let mut state = self.state.lock();
        let is_default = self.default_name.as_deref() == Some(name);
        if is_default || (state.registered.remove(name).is_none() && !state.listed.contains(name)) {
            return Err(unknown(name));
        }
        state.forget(name);
        Ok(())
    }
}

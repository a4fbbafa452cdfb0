//! From a source to the lane, and again when the source changes.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use berth_checkpoint::adapter::{AdapterFiles, CONFIG_FILE, FILES, SCRIPT, WEIGHTS};
use berth_core::{
    error::{Error, Kind, Place, Result, quoted},
    units::Size,
};
use berth_runtime::{
    AdapterLoader,
    service::{Adapter, HookService},
};
use berth_store::Store;
use futures_util::{StreamExt, future::OptionFuture, stream};
use sha2::{Digest, Sha256};

use super::{Adapters, residency::Resident};
use crate::{
    clock::seconds_since_1970,
    registry::{
        code,
        folder::{entries, is_archive},
        hooks,
        sources::{confine, within},
    },
};

/// How often to start over when the files change while they are read.
const RESTARTS: usize = 3;
const CHECKS_AT_ONCE: usize = 4;
const PERMIT_RETRY: Duration = Duration::from_millis(10);

fn unavailable(error: Error) -> Error {
    error.with_kind(Kind::Unavailable)
}

/// The adapter's own folder, which an archive may have wrapped in others.
fn descend(folder: PathBuf) -> PathBuf {
    match entries(&folder).as_deref() {
        Ok([only]) if folder.join(only).symlink_metadata().is_ok_and(|about| about.is_dir()) => {
            descend(folder.join(only))
        }
        _ => folder,
    }
}

fn missing(source: &str) -> Error {
    Error::new(Kind::NotFound, format!("there is no {CONFIG_FILE} in {source}"))
}

/// The same for the same files, on any host.
fn version_of(folder: &Path) -> Result<String> {
    let weights = WEIGHTS.iter().map(|name| folder.join(name)).find(|file| file.exists());
    let mut digest = Sha256::new();
    for path in [folder.join(CONFIG_FILE)].into_iter().chain(weights) {
        let failed = |error| Error::io(&path, error);
        let mut file = BufReader::with_capacity(1 << 20, File::open(&path).map_err(failed)?);
        while let block @ [_, ..] = file.fill_buf().map_err(failed)? {
            digest.update(block);
            let length = block.len();
            file.consume(length);
        }
    }
    Ok(hex::encode(digest.finalize()))
}

/// `stamp` is the latest that is known. Returns the stamp and the version of what was read.
fn read(
    store: &mut Store,
    loader: &AdapterLoader,
    source: &str,
    stamp: String,
    memory: Size,
) -> Result<(AdapterFiles, String, String)> {
    let mut before = Some(stamp);
    for _ in 0..RESTARTS {
        let stamp = before.ok_or_else(|| missing(source))?;
        let path = store.fetch(source, Some(FILES)).map_err(unavailable)?;
        let folder = if is_archive(&path) { store.unpack(&path) } else { Ok(path) };
        let files = folder.and_then(|folder| {
            let folder = descend(folder);
            code::warn_of_scripts(&folder, SCRIPT);
            code::warn_of_scripts(&folder.join("code"), "");
            Ok((loader.read(&folder, memory)?, version_of(&folder)?))
        });
        before = store.stamp(source, FILES).map_err(unavailable)?;
        if before.as_ref() == Some(&stamp) {
            return files.map(|(files, version)| (files, stamp, version));
        }
    }
    Err(Error::new(Kind::Unavailable, format!("{source} keeps changing")))
}

impl Adapters {
    pub(super) async fn stamp_of(&self, source: &str) -> Result<Option<String>> {
        let source = source.to_owned();
        self.store
            .fork()
            .off_thread(move |store| store.stamp(&source, FILES).map_err(unavailable))
            .await
    }

    /// An adapter that is refused is `BadInput`, and one that is not there is `NotFound`.
    pub(super) async fn load(&self, name: &str, source: &str) -> Result<Resident> {
        let loaded = self.try_load(name, source).await;
        match &loaded {
            Ok(_) => {
                tracing::info!(adapter = name, source, "adapter loaded");
                self.metrics.loads.inc();
            }
            Err(error) if error.kind != Kind::NotFound => _ = self.metrics.failures.inc(),
            Err(_) => {}
        }
        loaded.map_err(|error| {
            error.at(Place::Named(format!("adapter {} cannot be loaded", quoted(name))))
        })
    }

    async fn try_load(&self, name: &str, source: &str) -> Result<Resident> {
        let stamp = self.stamp_of(source).await?.ok_or_else(|| missing(source))?;
        let is_cold = self.state.lock().resident.peek(name).is_none();
        let memory = self.state.lock().resident.max_bytes;
        // It also bounds the files that wait in memory for room. A replacement never waits.
        let _turn = OptionFuture::from(is_cold.then(|| self.loads.acquire())).await;
        let loader = self.loader.clone();
        let owned = source.to_owned();
        let (mut files, stamp, version) = self
            .store
            .fork()
            .off_thread(move |store| read(store, &loader, &owned, stamp, memory))
            .await?;
        let hooks = self.start_hooks(name, source, files.script.take()).await?;
        let bytes = self.loader.size_of(&files);
        let permit = loop {
            let permit = self.state.lock().make_room(name, bytes)?;
            match permit {
                Some(permit) => break permit,
                None => tokio::time::sleep(PERMIT_RETRY).await,
            }
        };
        let adapter = Arc::new(Adapter { hooks, ..self.loader.install(files, permit).await? });
        let loaded_at = seconds_since_1970();
        Ok(Resident {
            adapter,
            source: source.to_owned(),
            stamp,
            new_stamp: None,
            looks: 0,
            bytes,
            version,
            loaded_at,
        })
    }

    /// Whoever may store an adapter under `--adapters`, or have a platform name any folder, may not
    /// be meant to run code here.
    fn may_run_code(&self, name: &str, source: &str) -> bool {
        let server = &self.launcher.server;
        // A link under that folder may lead out of it, and a source may name the folder another way.
        let is_on_demand = self.source.iter().any(|folder| Path::new(source).starts_with(folder))
            || within(source, self.source.iter()).is_some();
        let is_own = self.own.get(name).is_some_and(|own| own == source);
        let is_allowed = !is_on_demand && confine(source, server, [].iter()).is_ok();
        server.trusts_remote_code || (!source.starts_with("hf://") && (is_own || is_allowed))
    }

    async fn start_hooks(
        &self,
        name: &str,
        source: &str,
        script: Option<String>,
    ) -> Result<Option<Arc<dyn HookService>>> {
        let Some(script) = script else { return Ok(None) };
        if !hooks::are_in(&script) {
            tracing::warn!(adapter = name, "its {SCRIPT} has no formatter, and is not run");
            return Ok(None);
        }
        if !self.may_run_code(name, source) {
            let error = Error::bad_input(format!("its {SCRIPT} has formatters, which are code"));
            return Err(error.advise("read it, and then set --trust-remote-code"));
        }
        self.may_have_hooks.store(true, Relaxed);
        let launcher = self.launcher.clone();
        let started =
            self.store.fork().off_thread(move |store| launcher.start(Some(&script), store)).await;
        started.map(Some).map_err(|error| error.under(format!("its {SCRIPT} cannot be loaded")))
    }

    /// Two looks settle a change, which leaves a third of the period for loading it.
    pub(super) async fn keep_fresh(adapters: Weak<Self>, period: Duration) {
        loop {
            tokio::time::sleep(period / 3).await;
            let Some(adapters) = adapters.upgrade() else { return };
            let names: Vec<String> =
                adapters.state.lock().resident.all().map(|(name, _)| name.clone()).collect();
            let checks = stream::iter(names).map(|name| adapters.clone().refresh(name));
            let outcomes: Vec<Result<()>> = checks.buffer_unordered(CHECKS_AT_ONCE).collect().await;
            let mut errors = outcomes.into_iter().filter_map(Result::err);
            if let Some(error) = errors.next() {
                let count = 1 + errors.count();
                tracing::warn!(count, %error, "adapters could not be refreshed, and go on as they were");
            }
        }
    }

    async fn refresh(self: Arc<Self>, name: String) -> Result<()> {
        let known =
            self.state.lock().resident.peek(&name).map(|old| (old.adapter.id, old.source.clone()));
        let Some((id, source)) = known else { return Ok(()) };
        let latest = self.stamp_of(&source).await?;
        // It may be evicted or replaced at any wait.
        let is_same = |old: &&mut Resident| old.adapter.id == id;
        let looks = self.state.lock().resident.peek(&name).filter(is_same).map_or(0, |old| {
            let earlier = if old.new_stamp == latest { old.looks } else { 0 };
            old.new_stamp = latest.clone();
            old.looks = if latest.as_ref() == Some(&old.stamp) { 0 } else { earlier + 1 };
            old.looks
        });
        // Its files arrive one by one, so a change must first stand still. One that fails is tried
        // again, less and less often.
        if looks < 2 || !looks.is_power_of_two() {
            return Ok(());
        }
        let loaded =
            OptionFuture::from(latest.map(|_| self.load(&name, &source))).await.transpose()?;
        let mut state = self.state.lock();
        match loaded {
            _ if state.resident.peek(&name).filter(is_same).is_none() => {}
            Some(resident) => state.resident.insert(&name, resident),
            // A platform may tidy away the files of an adapter that it has registered.
            None if state.registered.contains_key(&name) => {}
            None => {
                self.check_source_is_there()?;
                state.resident.remove(&name);
                state.listed.remove(&name);
            }
        }
        Ok(())
    }
}

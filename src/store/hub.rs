//! A repository on the Hugging Face Hub becomes a cache entry, with only the files that serving
//! reads.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Result},
    path::confined,
    units::Size,
};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use ureq::{
    Agent, Body,
    http::Response,
    tls::{RootCerts, TlsConfig},
};

use crate::{
    cache::{Cache, Entry, create_file, inside},
    source::variable,
};

const FILES_AT_ONCE: usize = 4;
/// Tries in a row that bring no bytes.
const TRIES: u32 = 4;
const PROGRESS_EVERY: Duration = Duration::from_secs(5);
const SMALL_FILES: [&str; 8] =
    [".py", ".model", ".spm", ".json", ".jinja", ".txt", ".toml", ".properties"];
const ADAPTER: (&str, &str) = ("adapter_model.", "");
/// How their names start and end. The first kind that a repository has is the only one fetched.
const WEIGHTS: [(&str, &str); 4] =
    [("model", ".safetensors"), ("pytorch_model", ".bin"), ("", ".pt"), ("", ".pth")];
/// What is escaped in one segment of a URL's path, and in a whole path.
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

#[derive(Deserialize)]
struct HubFile {
    path: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    /// Its SHA-256.
    oid: String,
}

struct Hub {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    repository: String,
}

pub fn is_repository_name(name: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    let is_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain);
    name.splitn(2, '/').all(is_part)
}

/// `location` is `org/name[@revision]`. A copy in Hugging Face's own cache has no entry.
pub fn fetch(location: &str, cache: &Cache) -> Result<(PathBuf, Option<Entry>)> {
    #[derive(Deserialize)]
    struct Revision {
        sha: String,
    }
    let (repository, revision) = location.split_once('@').unwrap_or((location, "main"));
    let repository = repository.trim_end_matches('/');
    if !is_repository_name(repository) {
        bail!("a Hub source is hf://org/name, or hf://org/name@revision");
    }
    let offline = variable("HF_HUB_OFFLINE").map(|value| value.to_lowercase());
    if !matches!(offline.as_deref(), None | Some("0" | "false")) {
        let missing = format!("HF_HUB_OFFLINE is set, and {repository} is not in HF_HOME");
        let folder = snapshot(repository, revision).ok_or_else(|| Error::bad_input(missing))?;
        return Ok((folder, None));
    }
    let hub = Hub::new(repository);
    let Revision { sha } =
        hub.ask(&format!("revision/{}", utf8_percent_encode(revision, SEGMENT)))?;
    let entry = cache.get_or_fill(&format!("{} {repository} {sha}", hub.endpoint), |staging| {
        let files = hub.files_to_serve(&sha)?;
        staging.reserve(files.iter().map(|file| file.size).fold(0, u64::saturating_add))?;
        hub.download_all(&sha, &files, &staging.files())
    })?;
    Ok((entry.files(), Some(entry)))
}

fn choose(mut files: Vec<HubFile>) -> Vec<HubFile> {
    let is_of = |file: &HubFile, (start, end): (&str, &str)| {
        file.path.rsplit('/').next().is_some_and(|name| name.starts_with(start))
            && file.path.ends_with(end)
    };
    let weights = WEIGHTS.into_iter().find(|&kind| files.iter().any(|file| is_of(file, kind)));
    let is_adapter = files.iter().any(|file| is_of(file, ADAPTER));
    let weights = weights.filter(|(start, _)| !(is_adapter && start.is_empty()));
    files.retain(|file| match file.path.strip_suffix(".index.json") {
        Some(indexed) => weights.is_some_and(|(_, end)| indexed.ends_with(end)),
        None => {
            let small = SMALL_FILES.iter().any(|end| file.path.ends_with(end));
            small || is_of(file, ADAPTER) || weights.is_some_and(|kind| is_of(file, kind))
        }
    });
    files
}

fn snapshot(repository: &str, revision: &str) -> Option<PathBuf> {
    let home = variable("HF_HOME").or_else(|| Some(variable("HOME")? + "/.cache/huggingface"));
    let hub = variable("HF_HUB_CACHE").or_else(|| Some(home? + "/hub"))?;
    let folder = Path::new(&hub).join(format!("models--{}", repository.replace('/', "--")));
    let revision = confined(Path::new(revision))?;
    let commit = std::fs::read_to_string(folder.join("refs").join(&revision));
    let commit = commit.map_or(revision, |commit| commit.trim().into());
    Some(folder.join("snapshots").join(commit)).filter(|snapshot| snapshot.is_dir())
}

impl Hub {
    fn new(repository: &str) -> Self {
        #[allow(
            deprecated,
            reason = "the S3 client has ring too, and aws-lc adds minutes to a build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(Duration::from_secs(120)));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: ["HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
                .into_iter()
                .find_map(variable),
            repository: repository.to_owned(),
        }
    }

    /// The token does not follow a redirect.
    fn get(&self, path: &str, from: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        request.call()
    }

    /// Repeats `attempt` until it succeeds, is refused, or stops raising its count of bytes.
    fn persist<T>(
        &self,
        what: &str,
        mut attempt: impl FnMut(&mut u64) -> Result<T, ureq::Error>,
    ) -> Result<T> {
        let mut tries = 0;
        let mut progress = 0;
        loop {
            let before = progress;
            let error = match attempt(&mut progress) {
                Ok(done) => return Ok(done),
                Err(error) => error,
            };
            let failure = bad_input!(
                "cannot fetch {what} of {} from {}: {error}",
                self.repository,
                self.endpoint
            );
            tries = if progress > before { 1 } else { tries + 1 };
            if let ureq::Error::StatusCode(400..=428) = error {
                return Err(failure.advise(
                    "check the name and the revision; a gated or private model needs HF_TOKEN",
                ));
            }
            if tries == TRIES {
                return Err(failure.with_kind(Kind::Unavailable));
            }
            thread::sleep(Duration::from_millis(100 << tries));
        }
    }

    fn ask<T: DeserializeOwned>(&self, question: &str) -> Result<T> {
        self.persist("the listing", |_| {
            let mut reply = self.get(&format!("api/models/{}/{question}", self.repository), 0)?;
            Ok(serde_json::from_slice(&reply.body_mut().read_to_vec()?).map_err(io::Error::from)?)
        })
    }

    fn files_to_serve(&self, commit: &str) -> Result<Vec<HubFile>> {
        let top: Vec<HubFile> = self.ask(&format!("tree/{commit}"))?;
        // sentence-transformers keeps its modules in folders such as 1_Pooling.
        let has_modules = top.iter().any(|file| file.path == "modules.json");
        let is_module = |name: &str| match name.split_once('_') {
            Some((index, kind)) => {
                has_modules && index.parse::<u8>().is_ok() && !kind.contains('.')
            }
            None => false,
        };
        let mut below = Vec::new();
        for folder in top.iter().filter(|file| file.path == "code" || is_module(&file.path)) {
            let folder = utf8_percent_encode(&folder.path, PATH);
            below.extend(choose(self.ask(&format!("tree/{commit}/{folder}"))?));
        }
        Ok(choose(top).into_iter().chain(below).collect())
    }

    fn download_all(&self, commit: &str, files: &[HubFile], folder: &Path) -> Result<()> {
        let total = Size(files.iter().map(|file| file.size).sum());
        let url = format!("hf://{}", self.repository);
        tracing::info!(url, commit, objects = files.len(), size = %total, "downloading");
        let started = Instant::now();
        let received = AtomicU64::new(0);
        let has_failed = AtomicBool::new(false);
        let left = Mutex::new(files.iter());
        let reported = Mutex::new(started);
        let count = |bytes: u64| {
            let received = received.fetch_add(bytes, Relaxed);
            let mut reported = reported.lock();
            if reported.elapsed() > PROGRESS_EVERY {
                *reported = Instant::now();
                tracing::info!(url, "downloaded {} of {total}", Size(received));
            }
        };
        let next = || left.lock().next().filter(|_| !has_failed.load(Relaxed));
        let work = || {
            let done = std::iter::from_fn(next)
                .try_for_each(|file| self.download(commit, file, folder, count));
            done.inspect_err(|_| has_failed.store(true, Relaxed))
        };
        thread::scope(|scope| {
            let workers = [(); FILES_AT_ONCE].map(|()| scope.spawn(work));
            workers.into_iter().try_for_each(|worker| {
                worker.join().unwrap_or(Err(Error::internal("a download ended in a panic")))
            })
        })?;
        tracing::info!(url, "downloaded {total} in {:.1?}", started.elapsed());
        Ok(())
    }

    fn download(
        &self,
        commit: &str,
        file: &HubFile,
        folder: &Path,
        count: impl Fn(u64),
    ) -> Result<()> {
        let mut target = create_file(&folder.join(inside(&file.path, &file.path)?))?;
        let name = utf8_percent_encode(&file.path, PATH);
        let url = format!("{}/resolve/{commit}/{name}", self.repository);
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        self.persist(&file.path, |done| {
            let reply = self.get(&url, *done)?;
            // Not every mirror honours Range.
            let repeated = if reply.status() == 206 { 0 } else { *done };
            let mut body = reply.into_body().into_reader();
            io::copy(&mut body.by_ref().take(repeated), &mut io::sink())?;
            while *done < file.size {
                let wanted = buffer.len().min((file.size - *done) as usize);
                let length = body.read(&mut buffer[..wanted])?;
                if length == 0 {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                }
                target.write_all(&buffer[..length])?;
                hash.update(&buffer[..length]);
                *done += length as u64;
                count(length as u64);
            }
            Ok(())
        })?;
        if file.lfs.as_ref().is_some_and(|lfs| lfs.oid != hex::encode(hash.finalize())) {
            bail!("{} of {} arrived with the wrong SHA-256", file.path, self.repository);
        }
        Ok(())
    }
}

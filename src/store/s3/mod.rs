//! An S3 object or prefix becomes a cache entry.

mod bucket;
mod client;
mod download;
mod objects;
mod upload;

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use berth_core::{
    bad_input, bail,
    error::{Error, Result},
};
use bucket::{Bucket, MAX_OBJECTS, Object};
use download::Interruption;
use parking_lot::Mutex;
use tokio::{runtime::Handle, time::timeout};

use crate::{
    Listed,
    archive::{self, archive_stem},
    cache::{Cache, Entry, Lookup, inside},
    cancel::Cancel,
};

/// How many times to start over when an object is replaced during its download.
const RESTARTS: usize = 3;
/// Of a transform job or a replay.
const MAX_FILES: usize = 5_000_000;
/// A caller may be waiting to hear that S3 is down.
const STAMP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Buckets {
    /// Connections by bucket, so that credentials and regions are looked up once.
    known: Arc<Mutex<HashMap<String, Bucket>>>,
    runtime: Handle,
    cancel: Cancel,
}

/// Each `location` is `bucket/key-or-prefix`.
impl Buckets {
    pub fn new() -> Self {
        Self { known: Arc::default(), runtime: Handle::current(), cancel: Cancel::default() }
    }

    pub fn fork(&self, cancel: Cancel) -> Self {
        Self { known: self.known.clone(), runtime: self.runtime.clone(), cancel }
    }

    fn with<T>(
        &self,
        location: &str,
        work: impl AsyncFnOnce(&mut Bucket, &str) -> Result<T>,
    ) -> Result<T> {
        let (name, key) = location.split_once('/').unwrap_or((location, ""));
        let known = self.known.lock().get(name).cloned();
        let mut bucket = known.map_or_else(|| self.runtime.block_on(Bucket::open(name)), Ok)?;
        let done = self.runtime.block_on(self.cancel.around(work(&mut bucket, key)))?;
        self.known.lock().insert(name.to_owned(), bucket);
        Ok(done)
    }

    /// Returns the file or folder, and the entry that holds it.
    pub fn fetch(
        &self,
        location: &str,
        only: Option<&[&str]>,
        cache: &Cache,
    ) -> Result<(PathBuf, Entry)> {
        self.with(location, async |bucket, key| {
            let mut restarts = 0;
            loop {
                let url = match fetch_once(bucket, key, only, cache).await {
                    Ok(fetched) => return Ok(fetched),
                    Err(Interruption::Failed(error)) => return Err(error),
                    Err(Interruption::Replaced(url)) => url,
                };
                if restarts == RESTARTS {
                    bail!("{url} keeps changing during its download");
                }
                tracing::warn!(url, "the object changed during its download, which starts over");
                restarts += 1;
            }
        })
    }

    /// Empty if the first of `only` is missing.
    pub fn stamp(&self, location: &str, only: &[&str]) -> Result<String> {
        self.with(location, async |bucket, key| {
            let silent = format!("{} gave no answer within {STAMP_TIMEOUT:?}", bucket.endpoint());
            let found = timeout(STAMP_TIMEOUT, find(bucket, key, Some(only))).await;
            let objects = found.map_err(|_| Error::bad_input(silent))??;
            let has_first =
                objects.iter().any(|object| object.key == key || object.key.ends_with(only[0]));
            let objects = objects.into_iter().filter(|_| has_first);
            Ok(objects.map(|Object { key, size, etag }| format!("{key} {size} {etag:?}")).collect())
        })
    }

    pub fn files(&self, location: &str) -> Result<Vec<Listed>> {
        self.with(location, async |bucket, key| {
            let objects = bucket.find(key, MAX_FILES).await?;
            let listed = |object: Object| {
                let below = Some(object.name_after(key)).filter(|name| !name.is_empty());
                let name = below.or(key.rsplit('/').next()).unwrap_or_default().to_owned();
                Listed {
                    source: bucket.url(&object.key),
                    name,
                    size: object.size,
                    etag: object.etag,
                }
            };
            Ok(objects.into_iter().map(listed).collect())
        })
    }

    pub fn children(&self, location: &str) -> Result<Vec<String>> {
        let folder = format!("{}/", location.trim_end_matches('/'));
        self.with(&folder, async |bucket, prefix| bucket.children(prefix).await)
    }
}

async fn find(bucket: &mut Bucket, key: &str, only: Option<&[&str]>) -> Result<Vec<Object>> {
    let mut objects = bucket.find(key, MAX_OBJECTS).await?;
    objects.retain(|object| {
        let name = object.name_after(key);
        name.is_empty()
            || only.is_none_or(|names| names.contains(&name.split('/').next().unwrap_or(name)))
    });
    Ok(objects)
}

async fn fetch_once(
    bucket: &mut Bucket,
    key: &str,
    only: Option<&[&str]>,
    cache: &Cache,
) -> Result<(PathBuf, Entry), Interruption> {
    let objects = find(bucket, key, only).await?;
    let url = bucket.url(key);
    if objects.is_empty() {
        return Err(bad_input!("{url} is not an object, and there are none under it").into());
    }
    let is_one_object = matches!(&objects[..], [object] if object.key == key);
    let is_archive = is_one_object && archive_stem(key).is_some();
    let prefix =
        if is_one_object { key.rsplit_once('/').map_or("", |(folder, _)| folder) } else { key };
    let local_name = |object: &Object| inside(object.name_after(prefix), &bucket.url(&object.key));

    let versions: Vec<_> =
        objects.iter().map(|object| (&object.key, object.size, &object.etag)).collect();
    let entry = match cache.look_up(&format!("{} {url} {versions:?}", bucket.endpoint()))? {
        Lookup::Hit(entry) => {
            tracing::info!(url, "the cached copy is whole and current");
            entry
        }
        Lookup::Miss(mut staging) => {
            let sizes = objects.iter().map(|object| object.size);
            staging.reserve(sizes.fold(0, u64::saturating_add))?;
            if is_archive {
                download::all(bucket, &url, &[(&objects[0], staging.scratch_file())]).await?;
                archive::unpack(&staging.scratch_file(), &url, &mut staging)?;
            } else {
                let mut targets = Vec::new();
                for object in &objects {
                    targets.push((object, staging.files().join(local_name(object)?)));
                }
                download::all(bucket, &url, &targets).await?;
            }
            staging.publish()?
        }
    };
    let mut path = entry.files();
    if is_one_object && !is_archive {
        path.push(local_name(&objects[0])?);
    }
    Ok((path, entry))
}

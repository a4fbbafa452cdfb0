//! An S3 object or prefix becomes a cache entry.

mod bucket;
mod client;
mod download;
mod upload;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use berth_core::{
    error::{Error, Result},
    path::confined,
};
use bucket::{Bucket, Object};
use download::Interruption;
use parking_lot::Mutex;

use crate::{
    Listed,
    archive::{self, archive_stem},
    cache::{Cache, Entry, Lookup},
};

/// How many times to start over when an object is replaced during its download.
const RESTARTS: usize = 3;
/// A caller may be waiting to hear that S3 is down.
const STAMP_TIMEOUT: Duration = Duration::from_secs(10);

/// Connections by bucket, so that credentials and regions are looked up once.
#[derive(Clone, Default)]
pub struct Buckets(Arc<Mutex<HashMap<String, Bucket>>>);

/// Each `location` is `bucket/key-or-prefix`.
impl Buckets {
    async fn with<T>(
        &self,
        location: &str,
        work: impl AsyncFnOnce(&mut Bucket, &str) -> Result<T>,
    ) -> Result<T> {
        let (name, key) = location.split_once('/').unwrap_or((location, ""));
        let known = self.0.lock().get(name).cloned();
        let mut bucket = match known {
            Some(bucket) => bucket,
            None => Bucket::open(name).await?,
        };
        let done = work(&mut bucket, key).await?;
        self.0.lock().insert(name.to_owned(), bucket);
        Ok(done)
    }

    /// Returns the entry, and the file or folder within it.
    pub async fn fetch(
        &self,
        location: &str,
        only: Option<&[&str]>,
        cache: &Cache,
    ) -> Result<(Entry, PathBuf)> {
        let fetch = async |bucket: &mut Bucket, key: &str| {
            let mut restarts = 0;
            loop {
                match fetch_once(bucket, key, only, cache).await {
                    Ok(fetched) => return Ok(fetched),
                    Err(Interruption::Failed(error)) => return Err(error),
                    Err(Interruption::Replaced(url)) if restarts == RESTARTS => {
                        return Err(Error::bad_input(format!(
                            "{url} keeps changing during its download"
                        )));
                    }
                    Err(Interruption::Replaced(url)) => {
                        tracing::warn!(
                            url,
                            "the object changed during its download, which starts over"
                        )
                    }
                }
                restarts += 1;
            }
        };
        self.with(location, fetch).await
    }

    pub async fn stamps(&self, location: &str, only: &[&str]) -> Result<Vec<String>> {
        let stamps = async |bucket: &mut Bucket, key: &str| {
            let silent = Error::bad_input(format!(
                "{} gave no answer within {STAMP_TIMEOUT:?}",
                bucket.endpoint()
            ));
            let objects = tokio::time::timeout(STAMP_TIMEOUT, find(bucket, key, Some(only)))
                .await
                .map_err(|_| silent)??;
            let has_first =
                objects.iter().any(|object| object.key == key || object.key.ends_with(only[0]));
            let objects = objects.into_iter().filter(|_| has_first);
            Ok(objects.map(|Object { key, size, etag }| format!("{key} {size} {etag:?}")).collect())
        };
        self.with(location, stamps).await
    }

    pub async fn files(&self, location: &str) -> Result<Vec<Listed>> {
        let list = async |bucket: &mut Bucket, key: &str| {
            let objects = bucket.find(key).await?;
            let listed = |object: Object| {
                let below = Some(object.key[key.len()..].trim_start_matches('/'))
                    .filter(|name| !name.is_empty());
                let name = below.or(key.rsplit('/').next()).unwrap_or_default().to_owned();
                Listed { source: bucket.url(&object.key), name, size: object.size }
            };
            Ok(objects.into_iter().map(listed).collect())
        };
        self.with(location, list).await
    }

    pub async fn has(&self, location: &str) -> Result<bool> {
        self.with(location, async |bucket, key| {
            Ok(bucket.find(key).await?.iter().any(|object| object.key == key))
        })
        .await
    }

    pub async fn upload(&self, path: &Path, location: &str) -> Result<()> {
        self.with(location, async |bucket, key| upload::file(bucket, path, key).await).await
    }

    pub async fn children(&self, location: &str) -> Result<Vec<String>> {
        let folder = format!("{}/", location.trim_end_matches('/'));
        self.with(&folder, async |bucket, prefix| bucket.children(prefix).await).await
    }
}

async fn find(bucket: &mut Bucket, key: &str, only: Option<&[&str]>) -> Result<Vec<Object>> {
    let mut objects = bucket.find(key).await?;
    objects.retain(|object| {
        let name = object.key[key.len()..].trim_start_matches('/');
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
) -> Result<(Entry, PathBuf), Interruption> {
    let objects = find(bucket, key, only).await?;
    if objects.is_empty() {
        let url = bucket.url(key);
        return Err(Error::bad_input(format!(
            "{url} is not an object, and there are none under it"
        ))
        .into());
    }
    let is_one_object = matches!(&objects[..], [object] if object.key == key);
    let is_archive = is_one_object && archive_stem(key).is_some();
    let prefix_length =
        if is_one_object { key.rfind('/').map_or(0, |slash| slash + 1) } else { key.len() };
    let local_name = |object: &Object| {
        let name = confined(Path::new(object.key[prefix_length..].trim_start_matches('/')));
        name.ok_or_else(|| {
            Error::bad_input(format!(
                "{} would be written outside the folder",
                bucket.url(&object.key)
            ))
        })
    };

    let versions: Vec<_> =
        objects.iter().map(|object| (&object.key, object.size, &object.etag)).collect();
    let entry =
        match cache.look_up(&format!("{} {} {versions:?}", bucket.endpoint(), bucket.url(key)))? {
            Lookup::Hit(entry) => {
                tracing::info!(url = bucket.url(key), "the cached copy is whole and current");
                entry
            }
            Lookup::Miss(mut staging) => {
                staging.reserve(
                    objects.iter().map(|object| object.size).fold(0, u64::saturating_add),
                )?;
                let mut targets = Vec::new();
                for object in &objects {
                    targets.push((
                        object,
                        if is_archive {
                            staging.scratch_file()
                        } else {
                            staging.files().join(local_name(object)?)
                        },
                    ));
                }
                download::all(bucket, &bucket.url(key), &targets).await?;
                if is_archive {
                    archive::unpack(&staging.scratch_file(), &bucket.url(key), &mut staging)?;
                }
                staging.publish()?
            }
        };
    let path = if is_one_object && !is_archive {
        entry.files().join(local_name(&objects[0])?)
    } else {
        entry.files()
    };
    Ok((entry, path))
}

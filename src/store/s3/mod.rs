//! An S3 object or prefix becomes a cache entry.

mod bucket;
mod client;
mod download;

use std::path::{Path, PathBuf};

use bucket::{Bucket, Object};
use download::Interruption;

use super::{
    archive::{self, archive_stem},
    cache::{Cache, Entry, Lookup},
    confined,
};
use crate::error::Failure;

/// How many times to start over when an object is replaced during its download.
const RESTARTS: usize = 3;

/// `location` is `bucket/key-or-prefix`. Returns the entry, and the file or folder within it.
pub async fn fetch(location: &str, cache: &Cache) -> Result<(Entry, PathBuf), Failure> {
    let (bucket, key) = location.split_once('/').unwrap_or((location, ""));
    let mut bucket = Bucket::open(bucket).await?;
    let mut restarts = 0;
    loop {
        match fetch_once(&mut bucket, key, cache).await {
            Ok(fetched) => return Ok(fetched),
            Err(Interruption::Failed(failure)) => return Err(failure),
            Err(Interruption::Replaced(url)) if restarts == RESTARTS => {
                return Err(Failure::new(format!("{url} keeps changing during its download")));
            }
            Err(Interruption::Replaced(url)) => {
                tracing::warn!(url, "the object changed during its download, which starts over")
            }
        }
        restarts += 1;
    }
}

async fn fetch_once(
    bucket: &mut Bucket,
    key: &str,
    cache: &Cache,
) -> Result<(Entry, PathBuf), Interruption> {
    let objects = bucket.find(key).await?;
    let is_one_object = matches!(&objects[..], [object] if object.key == key);
    let is_archive = is_one_object && archive_stem(key).is_some();
    let prefix_length =
        if is_one_object { key.rfind('/').map_or(0, |slash| slash + 1) } else { key.len() };
    let local_name = |object: &Object| {
        let name = confined(Path::new(object.key[prefix_length..].trim_start_matches('/')));
        name.ok_or_else(|| {
            Failure::new(format!("{} would be written outside the folder", bucket.url(&object.key)))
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

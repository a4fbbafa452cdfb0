//! Single objects, as a transform job reads and writes them. Each `location` is `bucket/key`.

use std::{cell::RefCell, ops::Range, path::Path, sync::Once};

use berth_core::{
    bad_input,
    error::{Error, Result},
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    Buckets,
    bucket::{Bucket, Object, Refusal},
    download::{self, Interruption},
    upload::{self, NOTE},
};
use crate::Listed;

const AT_ONCE: usize = 8;

fn key_of(location: &str) -> &str {
    location.split_once('/').map_or("", |(_, key)| key)
}

/// Whoever may only write cannot know what is there.
fn or_none<T>(answer: Result<T, Refusal>) -> Result<Option<T>, Refusal> {
    match answer {
        Err(Refusal { status: Some(404), .. }) => Ok(None),
        Err(Refusal { status: Some(403), .. }) => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!(
                    "without s3:GetObject on the outputs, a rerun cannot skip what is done"
                )
            });
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

async fn get(bucket: &Bucket, key: &str) -> Result<Option<Vec<u8>>> {
    let get = async {
        let request = bucket.client().get_object().bucket(&bucket.name).key(key);
        let Some(reply) = or_none(request.send().await.map_err(Refusal::from))? else {
            return Ok(None);
        };
        Ok(Some(reply.body.collect().await.map_err(|error| Refusal::broken(&error))?.to_vec()))
    };
    get.await.map_err(|refusal| bucket.explain(key, &refusal))
}

impl Buckets {
    /// Fails if the object is no longer the one that was listed.
    pub fn read(&self, file: &Listed, range: Range<u64>) -> Result<Bytes> {
        self.with(file.source.trim_start_matches("s3://"), async |bucket, key| {
            let object = Object { key: key.to_owned(), size: file.size, etag: file.etag.clone() };
            let all = RefCell::new(vec![0; (range.end - range.start) as usize]);
            let write = |start: u64, bytes: &[u8]| {
                let offset = (start - range.start) as usize;
                all.borrow_mut()[offset..offset + bytes.len()].copy_from_slice(bytes);
                Ok(())
            };
            let parts = download::parts_of(range.clone());
            let parts = parts.map(|part| download::part(bucket, &object, part, &write));
            match stream::iter(parts).buffer_unordered(AT_ONCE).try_collect().await {
                Ok(()) => Ok(all.take().into()),
                Err(Interruption::Failed(error)) => Err(error),
                Err(Interruption::Replaced(_)) => Err(bad_input!("it changed while it was read")),
            }
        })
    }

    /// `None` if there is no such object.
    pub fn note_of(&self, location: &str) -> Result<Option<String>> {
        self.with(location, async |bucket, key| {
            let head = async |bucket: &Bucket| {
                let request = bucket.client().head_object().bucket(&bucket.name).key(key);
                or_none(request.send().await.map_err(Refusal::from))
            };
            let found = bucket.in_its_region(key, head).await?;
            Ok(found.map(|head| head.metadata.unwrap_or_default().remove(NOTE).unwrap_or_default()))
        })
    }

    pub fn get(&self, location: &str) -> Result<Option<Vec<u8>>> {
        self.with(location, async |bucket, key| get(bucket, key).await)
    }

    /// In order, and passing over those that are missing. They are all in one bucket.
    pub fn get_each(
        &self,
        locations: &[String],
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(first) = locations.first() else { return Ok(()) };
        self.with(first, async |bucket, _| {
            let requests = locations.iter().map(|location| get(bucket, key_of(location)));
            let mut objects = stream::iter(requests).buffered(AT_ONCE / 2);
            while let Some(object) = objects.try_next().await? {
                take(&object.unwrap_or_default())?;
            }
            Ok(())
        })
    }

    pub fn put(&self, location: &str, bytes: Vec<u8>) -> Result<()> {
        self.with(location, async |bucket, key| upload::bytes(bucket, bytes, key, "").await)
    }

    /// The whole file, unless a `range` is given. The `note` goes with the object.
    pub fn upload(
        &self,
        path: &Path,
        range: Option<Range<u64>>,
        location: &str,
        note: &str,
    ) -> Result<()> {
        let size = path.metadata().map_err(|error| Error::io(path, error))?.len();
        let range = range.unwrap_or(0..size);
        self.with(location, async |bucket, key| upload::file(bucket, path, range, key, note).await)
    }

    /// They are all in one bucket.
    pub fn delete(&self, locations: &[String]) -> Result<()> {
        let Some(first) = locations.first() else { return Ok(()) };
        self.with(first, async |bucket, _| {
            let delete = async |location: &String| {
                let request = bucket.client().delete_object().bucket(&bucket.name);
                request.key(key_of(location)).send().await.map(drop).map_err(|_| {
                    bad_input!("s3://{location} is not needed any more, and cannot be deleted")
                        .advise("the credentials need s3:DeleteObject")
                })
            };
            stream::iter(locations).map(delete).buffer_unordered(AT_ONCE).try_collect().await
        })
    }
}

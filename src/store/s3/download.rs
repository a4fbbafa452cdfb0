//! Downloads objects in parallel ranges, resuming each range where it broke off.

use std::{
    cell::Cell,
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use berth_core::{
    bad_input,
    error::{Error, Result},
    units::Size,
};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::bucket::{Bucket, Object, Refusal};
use crate::cache::create_file;

const PART_SIZE: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 16;
/// Tries in a row that bring no bytes. The SDK retries within each, until a body starts.
const TRIES: u32 = 4;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

pub enum Interruption {
    /// This object is no longer the one that was listed.
    Replaced(String),
    Failed(Error),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub async fn all(
    bucket: &Bucket,
    url: &str,
    targets: &[(&Object, PathBuf)],
) -> Result<(), Interruption> {
    for (_, path) in targets {
        create_file(path)?;
    }
    let total = Size(targets.iter().map(|(object, _)| object.size).sum());
    tracing::info!(url, objects = targets.len(), size = %total, "downloading");
    let started = Instant::now();
    let received = Cell::new(0);
    let parts = targets.iter().flat_map(|(object, path)| {
        parts_of(0..object.size).map(|range| part_of_file(bucket, object, path, range, &received))
    });
    let progress = async {
        loop {
            tokio::time::sleep(PROGRESS_EVERY).await;
            tracing::info!(url, "downloaded {} of {total}", Size(received.get()));
        }
    };
    tokio::select! {
        done = stream::iter(parts).buffer_unordered(PARTS_AT_ONCE).try_collect::<()>() => done?,
        () = progress => {}
    }
    tracing::info!(url, "downloaded {total} in {:.1?}", started.elapsed());
    Ok(())
}

pub fn parts_of(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    range.step_by(PART_SIZE as usize).map(move |start| start..end.min(start + PART_SIZE))
}

async fn part_of_file(
    bucket: &Bucket,
    object: &Object,
    path: &Path,
    range: Range<u64>,
    received: &Cell<u64>,
) -> Result<(), Interruption> {
    let file = File::options().write(true).open(path).map_err(|error| Error::io(path, error))?;
    let write = |start, bytes: &[u8]| {
        received.set(received.get() + bytes.len() as u64);
        file.write_all_at(bytes, start).map_err(|error| Error::io(path, error))
    };
    part(bucket, object, range, write).await
}

/// `write` gets each stretch of bytes, with its start in the object.
pub async fn part(
    bucket: &Bucket,
    object: &Object,
    mut missing: Range<u64>,
    write: impl Fn(u64, &[u8]) -> Result<()>,
) -> Result<(), Interruption> {
    let mut tries = 0;
    loop {
        let start = missing.start;
        let outcome = read_range(bucket, object, missing.clone(), |bytes| {
            write(missing.start, bytes)?;
            missing.start += bytes.len() as u64;
            Ok(())
        });
        let Some(refusal) = outcome.await? else { return Ok(()) };
        if missing.is_empty() {
            return Ok(());
        }
        tries = if missing.start > start { 1 } else { tries + 1 };
        if tries == TRIES || matches!(refusal.status, Some(400..=428)) {
            return Err(bucket.explain(&object.key, &refusal).into());
        }
        tokio::time::sleep(Duration::from_millis(50 << tries)).await;
    }
}

/// Returns what stopped it, if that may pass.
async fn read_range(
    bucket: &Bucket,
    object: &Object,
    range: Range<u64>,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Option<Refusal>, Interruption> {
    let replaced = || Err(Interruption::Replaced(bucket.url(&object.key)));
    let request = bucket.client().get_object().bucket(&bucket.name).key(&object.key);
    let request = request
        .range(format!("bytes={}-{}", range.start, range.end - 1))
        .set_if_match(object.etag.clone());
    let mut reply = match request.send().await.map_err(Refusal::from) {
        Ok(reply) => reply,
        Err(Refusal { status: Some(404 | 412 | 416), .. }) => return replaced(),
        Err(refusal) => return Ok(Some(refusal)),
    };
    // Not every server honours If-Match or Range.
    let bare =
        |etag: &Option<String>| etag.as_deref().map(|etag| etag.trim_matches('"').to_owned());
    if bare(&reply.e_tag).zip(bare(&object.etag)).is_some_and(|(now, listed)| now != listed) {
        return replaced();
    }
    let mut left = range.end - range.start;
    if reply.content_length.is_some_and(|length| length as u64 != left) {
        return Err(
            bad_input!("{} did not send the range that was asked for", bucket.endpoint()).into()
        );
    }
    let broken = |error: &dyn std::error::Error| Ok(Some(Refusal::broken(error)));
    while left > 0 {
        match tokio::time::timeout(STALL_TIMEOUT, reply.body.try_next()).await {
            Ok(Ok(Some(bytes))) if bytes.len() as u64 <= left => {
                write(&bytes)?;
                left -= bytes.len() as u64;
            }
            Ok(Ok(_)) => return broken(&std::io::Error::other("the body has the wrong length")),
            Ok(Err(error)) => return broken(&error),
            Err(stalled) => return broken(&stalled),
        }
    }
    Ok(None)
}

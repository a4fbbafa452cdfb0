//! Downloads a commit's files, and resumes each where it broke off.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use berth_core::{
    error::{Error, Kind, Result},
    units::Size,
};
use parking_lot::Mutex;
use percent_encoding::utf8_percent_encode;
use sha2::{Digest, Sha256};

use super::{
    client::{Client, Failure, header},
    listing::{HubFile, PATH},
};
use crate::cache::{create_file, inside};

const FILES_AT_ONCE: usize = 4;
const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub fn all(client: &Client, commit: &str, files: &[HubFile], folder: &Path) -> Result<()> {
    let total = Size(files.iter().map(|file| file.size).sum());
    let url = format!("hf://{}", client.repository);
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
            .try_for_each(|file| download(client, commit, file, folder, count));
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
    client: &Client,
    commit: &str,
    file: &HubFile,
    folder: &Path,
    count: impl Fn(u64),
) -> Result<()> {
    let path = folder.join(inside(&file.path, &file.path)?);
    let target = create_file(&path)?;
    let name = utf8_percent_encode(&file.path, PATH);
    let url = client.url(&format!("{}/resolve/{commit}/{name}", client.repository))?;
    let mut buffer = vec![0; 1 << 20];
    client.persist(&file.path, |done| {
        let reply = client.get(&url, *done)?;
        // Not every mirror honours Range.
        let range = header(&reply, "content-range").filter(|_| reply.status() == 206);
        let start =
            range.and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse().ok());
        let start = start.unwrap_or(if reply.status() == 206 { *done } else { 0 });
        let repeated = done.checked_sub(start).ok_or(io::Error::other("it sent another range"))?;
        let mut body = reply.into_body().into_reader();
        io::copy(&mut body.by_ref().take(repeated), &mut io::sink())?;
        while *done < file.size {
            client.cancel.check().map_err(Failure::Final)?;
            let wanted = buffer.len().min((file.size - *done) as usize);
            let length = body.read(&mut buffer[..wanted])?;
            if length == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            let written = target.write_all_at(&buffer[..length], *done);
            written.map_err(|error| Failure::Final(Error::io(&path, error)))?;
            *done += length as u64;
            count(length as u64);
        }
        Ok(())
    })?;
    let Some(lfs) = &file.lfs else { return Ok(()) };
    if lfs.oid != sha256_of(&path, &mut buffer).map_err(|error| Error::io(&path, error))? {
        let message =
            format!("{} of {} arrived with the wrong SHA-256", file.path, client.repository);
        return Err(Error::new(Kind::Unavailable, message));
    }
    Ok(())
}

fn sha256_of(path: &Path, buffer: &mut [u8]) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hash = Sha256::new();
    while let length @ 1.. = file.read(buffer)? {
        hash.update(&buffer[..length]);
    }
    Ok(hex::encode(hash.finalize()))
}

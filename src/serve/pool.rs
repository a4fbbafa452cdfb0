//! Keeps the decoding and encoding of large bodies off the I/O threads, so that health stays prompt.

use std::sync::Arc;

use berth_core::error::{Error, Kind, Result};
use tokio::sync::Semaphore;

/// For work that is slow whatever its size.
pub const NEVER_INLINE: usize = usize::MAX;
/// Up to this size, the work takes well under a millisecond.
const INLINE_BYTES: usize = 32 << 10;

pub struct Pool {
    threads: Arc<Semaphore>,
    admitted: Semaphore,
}

impl Pool {
    pub fn new(threads: usize, waiting: usize) -> Self {
        let admitted = threads.saturating_add(waiting).min(Semaphore::MAX_PERMITS);
        Self { threads: Arc::new(Semaphore::new(threads)), admitted: Semaphore::new(admitted) }
    }

    /// As [`Self::run`], for new requests, which are refused when too many wait already.
    pub async fn admit<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let message = "too many large bodies wait to be decoded (--max-queue raises the limit)";
        let admission = (bytes > INLINE_BYTES).then(|| self.admitted.try_acquire()).transpose();
        let _permit = admission.map_err(|_| Error::new(Kind::Full, message))?;
        self.run(bytes, work).await
    }

    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if bytes <= INLINE_BYTES {
            return work();
        }
        // The permit goes with the work, which runs on even if its caller leaves.
        let permit = self.threads.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|_| Error::internal("a codec failed unexpectedly"))?
    }
}

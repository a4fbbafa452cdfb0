//! Stops a download that nobody waits for any more.

use std::time::{Duration, Instant};

use berth_core::error::{Error, Kind, Result};
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct Cancel(pub CancellationToken);

fn stopped() -> Error {
    Error::new(Kind::Deadline, "nobody waits for it any more")
}

impl Cancel {
    pub fn check(&self) -> Result<()> {
        if self.0.is_cancelled() { Err(stopped()) } else { Ok(()) }
    }

    pub fn sleep(&self, time: Duration) -> Result<()> {
        let started = Instant::now();
        while let Some(left) = time.checked_sub(started.elapsed()) {
            self.check()?;
            std::thread::sleep(left.min(Duration::from_millis(100)));
        }
        self.check()
    }

    pub async fn around<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.0.run_until_cancelled(work).await.unwrap_or_else(|| Err(stopped()))
    }
}

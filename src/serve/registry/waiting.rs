//! Slow work that a load waits for.

use std::time::Duration;

use berth_core::{
    error::{Error, Kind, Result},
    units::Limit,
};

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let panicked = |_| Error::internal("reading its files ended in a panic");
    tokio::task::spawn_blocking(work).await.map_err(panicked)?
}

pub async fn within<T>(
    limit: &Limit<Duration>,
    what: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let late = |_| Error::new(Kind::Deadline, format!("{what} took longer than {limit}"));
    tokio::time::timeout(limit.value, work).await.map_err(late)?
}

//! Slow work that a load waits for.

use std::time::Duration;

use crate::{
    config::Limit,
    error::{Failure, Kind},
};

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let panicked = |_| Failure::new("reading its files ended in a panic").of_kind(Kind::Internal);
    tokio::task::spawn_blocking(work).await.map_err(panicked)?
}

pub async fn within<T>(
    limit: &Limit<Duration>,
    what: &str,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = |_| Failure::new(format!("{what} took longer than {limit}")).of_kind(Kind::Deadline);
    tokio::time::timeout(limit.value, work).await.map_err(late)?
}

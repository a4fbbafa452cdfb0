//! What becomes of a record that has failed.

use std::time::Duration;

use berth_codec::records::{Content, Layout};
use berth_core::error::{Error, Kind, Result};

const QUEUE_RETRY: Duration = Duration::from_millis(10);

/// Records wait for the queue, where a request would be refused.
pub async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    loop {
        match attempt().await {
            Err(error) if error.kind == Kind::Full => tokio::time::sleep(QUEUE_RETRY).await,
            outcome => return outcome,
        }
    }
}

/// Marks the record if the fault is its own and the settings allow it, and else fails the body.
pub fn blame(layout: &Layout, line: usize, error: Error) -> Result<Content> {
    let is_its_fault = match error.kind {
        Kind::BadInput | Kind::NotFound | Kind::TooLarge | Kind::UnsupportedMedia => true,
        Kind::Handler(status) => status <= 500,
        // An undeclared header would be marked in every file, and shift nothing, but hide a mistake.
        Kind::StrayHeader => false,
        _ => false,
    };
    if is_its_fault && layout.marks {
        Ok(Content::Bad(error))
    } else {
        Err(layout.locate(error, line))
    }
}

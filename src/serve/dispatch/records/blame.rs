//! What becomes of a record that has failed.

use std::time::Duration;

use berth_codec::records::Content;
use berth_core::error::{Error, Kind, Place, Result};

use crate::registry::Model;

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
pub fn blame(model: &Model, line: usize, error: Error) -> Result<Content> {
    let is_its_fault = match error.kind {
        Kind::BadInput | Kind::NotFound | Kind::TooLarge | Kind::Handler(..=500) => true,
        // An undeclared header would be marked in every file, and shift nothing, but hide a mistake.
        Kind::StrayHeader => line > 1,
        _ => false,
    };
    if is_its_fault && model.settings.records.marks {
        Ok(Content::Bad(error))
    } else {
        Err(error.at(Place::Line(line)))
    }
}

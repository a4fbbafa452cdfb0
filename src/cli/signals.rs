//! Listens for signals.

use berth_core::error::{Error, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| Error::internal(format!("cannot listen for signals: {error}")))
}

//! Whether the process should get traffic. Load has no say in it.

use berth_core::error::{Error, Kind, Result};
use tokio::sync::SetOnce;

#[derive(Default)]
pub struct Health {
    stopping: SetOnce<()>,
    broken: SetOnce<Error>,
    out_of_time: SetOnce<()>,
}

impl Health {
    pub fn live(&self) -> Result<()> {
        match self.broken.get() {
            Some(error) => Err(error.clone().with_kind(Kind::Unavailable)),
            None => Ok(()),
        }
    }

    pub fn ready(&self) -> Result<()> {
        self.live()?;
        if self.is_stopping() { Err(Self::stopping_error()) } else { Ok(()) }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.initialized()
    }

    pub async fn stopping(&self) {
        self.stopping.wait().await;
    }

    pub fn begin_stopping(&self) {
        _ = self.stopping.set(());
    }

    /// Reports a fault that only a new process can mend.
    pub fn report_broken(&self, error: Error) {
        _ = self.broken.set(error);
    }

    pub async fn broken(&self) -> Error {
        self.broken.wait().await.clone()
    }

    /// Ends the drain: every request that is left gets the error of [`Self::given_up`].
    pub fn give_up(&self) {
        _ = self.out_of_time.set(());
    }

    pub async fn given_up(&self) -> Error {
        self.out_of_time.wait().await;
        Self::stopping_error()
    }

    fn stopping_error() -> Error {
        Error::new(Kind::Unavailable, "the server is shutting down")
    }
}

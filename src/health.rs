//! Whether the process should get traffic. Load has no say in it.

use tokio::sync::SetOnce;

use crate::error::{Error, Failure, Kind, Result};

#[derive(Default)]
pub struct Health {
    stopping: SetOnce<()>,
    broken: SetOnce<Failure>,
    out_of_time: SetOnce<()>,
}

impl Health {
    pub fn live(&self) -> Result<()> {
        match self.broken.get() {
            Some(failure) => Err(Error::new(Kind::Unavailable, failure.to_string())),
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
    pub fn report_broken(&self, failure: Failure) {
        _ = self.broken.set(failure);
    }

    pub async fn broken(&self) -> Failure {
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

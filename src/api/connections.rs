//! The limits on connections, which HTTP and gRPC share.

use std::{
    os::fd::AsFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use berth_config::Settings;
use berth_core::{
    error::{Error, Kind, Result},
    units::Limit,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Connections past the limit are accepted up to this many times over, to be told of it.
const OVERFLOW: usize = 2;

pub struct Connections {
    permits: Arc<Semaphore>,
    limit: Limit<usize>,
    stall_timeout: Duration,
}

/// One that found no permit asks again with each request.
pub struct Connection {
    all: Arc<Connections>,
    permit: OnceLock<OwnedSemaphorePermit>,
}

impl Connections {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let limit = settings.max_connections.clone();
        let permits = Arc::new(Semaphore::new(limit.value.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self { permits, limit, stall_timeout: settings.stall_timeout })
    }

    pub fn most_sockets(&self) -> usize {
        self.limit.value.saturating_mul(OVERFLOW)
    }

    pub fn is_overflowing(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > self.most_sockets()
    }

    /// The usual soft limit of 1,024 open files would come first, and silently.
    pub fn allow_open_files(&self) {
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted =
            (self.most_sockets() as u64).saturating_mul(2).min(maximum.unwrap_or(u64::MAX));
        if current.is_some_and(|current| current < wanted) {
            _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
        }
    }

    pub fn open(self: &Arc<Self>, socket: &impl AsFd) -> Connection {
        // The kernel then cuts off a client that has stopped reading, which frees its reply.
        _ = socket2::SockRef::from(socket).set_tcp_user_timeout(Some(self.stall_timeout));
        let connection = Connection { all: self.clone(), permit: OnceLock::new() };
        _ = connection.check();
        connection
    }
}

impl Connection {
    pub fn check(&self) -> Result<()> {
        if self.permit.get().is_none() {
            let permit = self.all.permits.clone().try_acquire_owned().map_err(|_| {
                Error::new(Kind::Full, format!("the connections are full at {}", self.all.limit))
            })?;
            _ = self.permit.set(permit);
        }
        Ok(())
    }
}

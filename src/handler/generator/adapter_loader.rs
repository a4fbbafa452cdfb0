//! Puts adapters on a generator's lane.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::oneshot;

use super::{
    Link,
    stepper::{Command, Installation},
};
use crate::{
    checkpoint::{Modules, TextKit, adapter::AdapterFiles},
    config::Size,
    engine::Fault,
    error::{Error, Failure, Kind, Result},
    generation::Adapter,
    schedule::BASE,
    tensor::Datatype,
};

#[derive(Clone)]
pub struct AdapterLoader {
    pub(super) link: Link,
    pub(super) modules: Arc<Modules>,
    pub(super) text: Arc<TextKit>,
    pub(super) datatype: Datatype,
}

struct Installed(u64, Link);

impl Drop for Installed {
    fn drop(&mut self) {
        self.1.send(Command::Uninstall(self.0));
    }
}

impl AdapterLoader {
    /// This blocks. `memory` is what all adapters may take.
    pub fn read(&self, folder: &Path, memory: Size) -> Result<AdapterFiles, Failure> {
        AdapterFiles::read(folder, &self.modules, &self.text, memory)
    }

    /// The bytes that it will take on the device.
    pub fn size_of(&self, files: &AdapterFiles) -> u64 {
        (files.weight_count() * self.datatype.size()) as u64
    }

    /// `room` is dropped when the adapter is.
    pub async fn install(
        &self,
        files: AdapterFiles,
        room: impl Send + Sync + 'static,
    ) -> Result<Adapter> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(BASE + 1);
        let (id, (done, outcome)) = (NEXT_ID.fetch_add(1, Relaxed), oneshot::channel());
        let AdapterFiles { changes, vocabulary, text } = files;
        let holds = Box::new((Installed(id, self.link.clone()), room));
        self.link.send(Command::Install(Installation { id, changes, done }));
        match outcome.await {
            Ok(Ok(())) => Ok(Adapter { id, vocabulary, text: Arc::new(text), _holds: holds }),
            Ok(Err(Fault::OutOfMemory)) => {
                Err(Error::new(Kind::OutOfMemory, "the device has no room for it"))
            }
            Ok(Err(Fault::BadInput(cause))) => Err(Error::bad_input(cause)),
            Ok(Err(fault)) => Err(Error::new(Kind::Internal, fault.to_string())),
            Err(_) => Err(Error::new(Kind::Internal, "the model stopped while it was loading")),
        }
    }
}

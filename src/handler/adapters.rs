//! Puts adapters on a model's lane.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, TryRecvError},
    },
};

use tokio::sync::oneshot;

use super::{Context, link::Link};
use crate::{
    adapter::{Adapter, BASE},
    checkpoint::{
        Kit, ModuleId, Modules,
        adapter::{AdapterFiles, Change},
    },
    config::Size,
    engine::{Fault, Lane, Step, Weights},
    error::{Error, Failure, Kind, Result},
    tensor::Datatype,
};

enum Command {
    Install(Installation),
    Uninstall(u64),
}

struct Installation {
    id: u64,
    changes: Vec<(ModuleId, Change)>,
    done: oneshot::Sender<Result<(), Fault>>,
}

/// Callers' end.
#[derive(Clone)]
pub struct AdapterLoader {
    link: Link<Command>,
    modules: Arc<Modules>,
    kit: Kit,
    datatype: Datatype,
}

/// The lane's end.
pub struct Installer {
    commands: Receiver<Command>,
    pending: VecDeque<Installation>,
}

struct Installed(u64, Link<Command>);

impl Drop for Installed {
    fn drop(&mut self) {
        self.1.send(Command::Uninstall(self.0));
    }
}

impl AdapterLoader {
    pub(super) fn new(
        lane: &Lane,
        modules: Arc<Modules>,
        kit: Kit,
        datatype: Datatype,
    ) -> (Self, Installer) {
        let (link, commands) = Link::to(lane);
        (Self { link, modules, kit, datatype }, Installer { commands, pending: VecDeque::new() })
    }

    /// This blocks. `memory` is what all adapters may take.
    pub fn read(&self, folder: &Path, memory: Size) -> Result<AdapterFiles, Failure> {
        AdapterFiles::read(folder, &self.modules, &self.kit, memory)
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
        let AdapterFiles { changes, vocabulary, kit } = files;
        let holds = Box::new((Installed(id, self.link.clone()), room));
        self.link.send(Command::Install(Installation { id, changes, done }));
        match outcome.await {
            Ok(Ok(())) => Ok(Adapter { id, vocabulary, kit, _holds: holds }),
            Ok(Err(Fault::OutOfMemory)) => {
                Err(Error::new(Kind::OutOfMemory, "the device has no room for it"))
            }
            Ok(Err(Fault::BadInput(cause))) => Err(Error::bad_input(cause)),
            Ok(Err(fault)) => Err(Error::new(Kind::Internal, fault.to_string())),
            Err(_) => Err(Error::new(Kind::Internal, "the model stopped while it was loading")),
        }
    }
}

impl Installer {
    /// Installs a part of one adapter. It has finished once no loader and no adapter is left.
    pub fn step(&mut self, weights: &mut Weights, context: &Context) -> Step {
        let at_rest = loop {
            match self.commands.try_recv() {
                Ok(Command::Install(installation)) => self.pending.push_back(installation),
                Ok(Command::Uninstall(id)) => {
                    self.pending.retain(|installation| installation.id != id);
                    weights.uninstall(id);
                }
                Err(TryRecvError::Empty) => break Step::Idle(None),
                Err(TryRecvError::Disconnected) => break Step::Finished,
            }
        };
        let Some(mut next) = self.pending.pop_front() else { return at_rest };
        match weights.install(next.id, &mut next.changes) {
            Ok(()) if !next.changes.is_empty() => self.pending.push_back(next),
            outcome => _ = next.done.send(outcome.inspect_err(|fault| context.note(fault))),
        }
        Step::Worked
    }
}

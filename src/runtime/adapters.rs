//! Puts adapters on a model's lane.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
};

use berth_checkpoint::{Change, ModuleId, Tokenization, adapter::AdapterFiles, spec::ModelSpec};
use berth_core::{
    error::{Error, Kind, Result},
    plan::BASE,
    tensor::Datatype,
    units::Size,
};
use berth_engine::{Adaptable, Changes, Fault, Lane, Step};
use futures_util::future::try_join_all;
use tokio::sync::oneshot;

use crate::{Context, service::Adapter};

/// How many weights one step of an adapter's installation may go through.
const INSTALLED_AT_ONCE: usize = 1 << 24;

enum Command {
    Install(Installation),
    Uninstall(u64),
}

struct Installation {
    id: u64,
    portions: Vec<Changes>,
    done: oneshot::Sender<Result<(), Fault>>,
}

/// The way to one replica's installer, which finishes when the last of these is dropped.
#[derive(Clone)]
struct Link {
    commands: Sender<Command>,
    /// After `commands`, so that the task finds them closed when dropping this wakes it.
    lane: Lane,
}

impl Link {
    fn send(&self, command: Command) {
        // If the lane has gone, whoever waits on the command sees it dropped.
        _ = self.commands.send(command);
        self.lane.wake();
    }
}

/// Callers' end.
#[derive(Clone)]
pub struct AdapterLoader {
    /// One for each replica.
    links: Vec<Link>,
    spec: Arc<ModelSpec>,
    tokenization: Tokenization,
    datatype: Datatype,
}

/// The lane's end.
pub struct Installer {
    commands: Receiver<Command>,
    pending: VecDeque<Installation>,
}

struct Installed {
    id: u64,
    links: Vec<Link>,
}

impl Drop for Installed {
    fn drop(&mut self) {
        self.links.iter().for_each(|link| link.send(Command::Uninstall(self.id)));
    }
}

impl AdapterLoader {
    pub(super) fn new(
        context: &Context,
        spec: Arc<ModelSpec>,
        tokenization: Tokenization,
        datatype: Datatype,
    ) -> (Self, Vec<Installer>) {
        let ends = context.replicas.iter().map(|replica| {
            let (sender, commands) = mpsc::channel();
            let link = Link { commands: sender, lane: replica.lane.clone() };
            (link, Installer { commands, pending: VecDeque::new() })
        });
        let (links, installers) = ends.unzip();
        (Self { links, spec, tokenization, datatype }, installers)
    }

    /// So that a large adapter never holds up a step for long.
    fn portions(&self, changes: Vec<(ModuleId, Change)>) -> Vec<Changes> {
        let mut portions = Vec::new();
        let mut last = Vec::new();
        let mut work = 0;
        for (id, change) in changes {
            if work >= INSTALLED_AT_ONCE {
                portions.push(std::mem::take(&mut last).into());
                work = 0;
            }
            let reads_base = change.low_rank.as_ref().is_some_and(|pair| pair.magnitude.is_some());
            let (inputs, outputs) = self.spec.modules.all[id].shape.sides();
            work += change.weight_count() + usize::from(reads_base) * inputs * outputs;
            last.push((id, change));
        }
        portions.push(last.into());
        portions
    }

    /// This blocks. `memory` is what all adapters may take.
    pub fn read(&self, folder: &Path, memory: Size) -> Result<AdapterFiles> {
        AdapterFiles::read(folder, &self.spec.modules, &self.tokenization, memory)
    }

    /// The bytes that it will take on the device.
    pub fn size_of(&self, files: &AdapterFiles) -> u64 {
        (files.weight_count() * self.datatype.size()) as u64
    }

    /// `permit` is dropped when the adapter is.
    pub async fn install(
        &self,
        files: AdapterFiles,
        permit: impl Send + Sync + 'static,
    ) -> Result<Adapter> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(BASE + 1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let AdapterFiles { changes, vocabulary, tokenization, .. } = files;
        let holds = Box::new((Installed { id, links: self.links.clone() }, permit));
        let portions = self.portions(changes);
        let outcomes = self.links.iter().map(|link| {
            let (done, outcome) = oneshot::channel();
            link.send(Command::Install(Installation { id, portions: portions.clone(), done }));
            outcome
        });
        match try_join_all(Vec::from_iter(outcomes)).await.map(|all| all.into_iter().collect()) {
            Ok(Ok(())) => Ok(Adapter { id, vocabulary, tokenization, hooks: None, _holds: holds }),
            Ok(Err(Fault::OutOfMemory)) => {
                Err(Error::new(Kind::OutOfMemory, "the device has no room for it"))
            }
            Ok(Err(Fault::BadInput(cause))) => Err(Error::bad_input(cause)),
            Ok(Err(fault)) => Err(Error::internal(fault.to_string())),
            Err(_) => Err(Error::internal("the model stopped while it was loading")),
        }
    }
}

impl Installer {
    /// Installs a part of one adapter. It has finished once no loader and no adapter is left.
    pub fn step(&mut self, weights: &mut impl Adaptable, context: &Context) -> Step {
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
        match weights.install(next.id, &next.portions.pop().unwrap_or_default()) {
            Ok(()) if !next.portions.is_empty() => self.pending.push_back(next),
            outcome => _ = next.done.send(outcome.inspect_err(|fault| context.note(fault))),
        }
        Step::Worked
    }
}

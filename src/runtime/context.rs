//! What a model needs from the rest of the process.

use std::{sync::Arc, time::Instant};

use berth_config::{Batching, ModelSettings};
use berth_core::{
    device::Device,
    error::{Error, Kind, Result},
    memory::{Ledger, Permit},
};
use berth_engine::{DeviceSlot, Fault, Lane, Task};
use futures_util::future::try_join_all;

use crate::{
    health::Health,
    metrics::ModelMetrics,
    service::{Adapter, Call},
};

/// One copy of a model.
#[derive(Clone)]
pub struct Replica {
    /// It is on the first of the slots.
    pub lane: Lane,
    /// One for each shard.
    pub slots: Vec<DeviceSlot>,
}

pub struct Context {
    pub name: String,
    pub settings: ModelSettings,
    /// Never empty, and all on one kind of device.
    pub replicas: Vec<Replica>,
    pub metrics: Arc<ModelMetrics>,
    pub health: Arc<Health>,
    pub ledger: Arc<Ledger>,
    /// Its part of the memory budget. The lanes' tasks hold it until their tensors are freed.
    pub _lease: Box<dyn Send + Sync>,
}

impl Context {
    pub(crate) fn unbatched_because(&self) -> Option<String> {
        (self.settings.batching == Batching::Off).then(|| "batching is set to off".to_owned())
    }

    /// How many requests may share a forward pass.
    pub(crate) fn batch_requests(&self) -> usize {
        match self.settings.batching {
            Batching::Off => 1,
            _ => self.settings.max_batch_requests.unwrap_or(usize::MAX),
        }
    }

    pub fn probe_call(&self, adapter: Option<Arc<Adapter>>) -> Call {
        let deadline = Instant::now() + self.settings.load_timeout.value;
        Call { deadline, adapter, memory: Permit::unlimited(), stages: None }
    }

    pub fn is_on_cpu(&self) -> bool {
        self.replicas[0].lane.slot.device() == Device::Cpu
    }

    /// Makes a task for each replica at once, and hands all of them to their lanes, or none.
    /// Returns what `load` has said about the first.
    pub(super) async fn start<P: Send + 'static, K: Task + 'static, T: Send + 'static>(
        &self,
        parts: impl IntoIterator<Item = P>,
        load: impl Fn(P, &[DeviceSlot]) -> Result<(K, T)> + Send + Sync + 'static,
    ) -> Result<T> {
        let load = Arc::new(load);
        let loading = self.replicas.iter().zip(parts).map(|(Replica { lane, slots }, part)| {
            let load = load.clone();
            let slots = slots.clone();
            lane.prepare(move || load(part, &slots))
        });
        let (tasks, mut facts): (Vec<_>, Vec<_>) =
            try_join_all(Vec::from_iter(loading)).await?.into_iter().unzip();
        for (replica, task) in self.replicas.iter().zip(tasks) {
            replica.lane.add(Box::new(task));
        }
        Ok(facts.swap_remove(0))
    }

    pub(super) fn wake(&self) {
        self.replicas.iter().for_each(|replica| replica.lane.wake());
    }

    /// For tasks that block, each of which needs a thread of its own.
    pub fn move_to_own_lanes(
        &mut self,
        slots: impl IntoIterator<Item = DeviceSlot>,
    ) -> Result<(), Fault> {
        let replica =
            |slot: DeviceSlot| Ok(Replica { lane: Lane::spawn(slot.clone())?, slots: vec![slot] });
        self.replicas = slots.into_iter().map(replica).collect::<Result<_, Fault>>()?;
        Ok(())
    }

    /// Fails health if this fault has ruined the device.
    pub(super) fn note(&self, fault: &Fault) {
        if let Fault::DeviceLost(_) = fault {
            let error = Error::internal(format!("model {:?} can no longer answer", self.name));
            self.health.report_broken(error.advise(fault));
        }
    }
}

/// For the requests of a failed pass. Lowering `memory_flag` makes a pass need less memory.
pub fn pass_error(fault: &Fault, memory_flag: &str) -> Error {
    match fault {
        Fault::OutOfMemory => Error::new(
            Kind::OutOfMemory,
            format!("the model ran out of memory; lower {memory_flag}"),
        ),
        Fault::OverBudget(..) => fault.clone().into(),
        _ => Error::internal(format!("the model failed: {fault}")),
    }
}

//! The memory budget of each device. A model takes its part before it is loaded.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use berth_core::{
    bad_input,
    device::Device,
    error::{Error, Kind, Result, listed},
    memory::Ledger,
    units::Size,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    host::{self, resident_memory},
    pressure,
};

/// libtorch and the server on a CPU; libraries' workspaces on a GPU.
const CPU_OVERHEAD: u64 = 160 << 20;
const GPU_OVERHEAD: u64 = 512 << 20;
/// The rest of the spare memory is for activations and for requests in flight.
const PLANNED_PERCENT: u64 = 80;
const LEAST_LATE_CACHE: u64 = 64 << 20;
const LEAST_FOR_REQUESTS: u64 = 64 << 20;
const LEAST_SCRATCH: u64 = 128 << 20;
/// The rest is for what allocators keep, and for connections.
const CEILING_PERCENT: u64 = 90;
/// Where the size of the memory cannot be read.
const USUAL_LEFT: u64 = 2 << 30;

/// What one replica or shard asks for.
#[derive(Clone)]
pub struct Demand {
    pub name: String,
    pub device: Device,
    pub weights: u64,
    /// Its weights would be half the size in another datatype.
    pub can_halve: bool,
    /// Users' code may load less than its folder holds, so this alone never stops a start-up.
    pub is_guess: bool,
    pub kv_cache: Want,
    pub adapters: Want,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Nothing,
    Exactly(Size),
    Spare,
}

impl Want {
    fn fixed(self) -> u64 {
        if let Self::Exactly(size) = self { size.0 } else { 0 }
    }

    fn or(self, size: u64) -> Self {
        if self == Self::Spare { Self::Exactly(Size(size)) } else { self }
    }
}

/// What it was given.
#[derive(Clone)]
pub struct Share {
    pub device: Device,
    pub weights: Size,
    pub kv_cache: Size,
    pub adapters: Size,
    returned: watch::Receiver<()>,
}

impl Share {
    fn total(&self) -> u64 {
        self.weights.0 + self.kv_cache.0 + self.adapters.0
    }

    /// Ends when its lease has.
    pub async fn returned(mut self) {
        _ = self.returned.changed().await;
    }
}

/// Drop it after the model's tensors.
pub struct Lease {
    accounts: Accounts,
    pub share: Share,
    _alive: watch::Sender<()>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        berth_engine::return_memory(self.share.device);
        if let Some(account) = self.accounts.lock().get_mut(&self.share.device) {
            account.leased -= self.share.total();
        }
    }
}

struct Account {
    capacity: Option<u64>,
    leased: u64,
}

type Accounts = Arc<Mutex<HashMap<Device, Account>>>;

pub struct Budget {
    limit: Option<Size>,
    for_requests: Option<Size>,
    accounts: Accounts,
    pub ledger: Arc<Ledger>,
}

impl Budget {
    pub fn new(limit: Option<Size>, for_requests: Option<Size>) -> Self {
        let ledger = Ledger::new(0, 0);
        let budget = Self { limit, for_requests, accounts: Accounts::default(), ledger };
        budget.review();
        if let Some(capacity) = host::capacity(limit) {
            pressure::watch(&budget.ledger, capacity as usize);
        }
        budget
    }

    /// A lease for each demand, or none at all. At start-up, `replaced` is `None`, and the models
    /// divide the spare memory among them. Later it holds the shares that these take over.
    pub fn lease(
        &self,
        mut demands: Vec<Demand>,
        replaced: Option<&[Share]>,
    ) -> Result<Vec<Lease>> {
        if let Some(replaced) = replaced {
            demands.iter_mut().for_each(|demand| demand.settle(replaced));
        }
        let mut accounts = self.accounts.lock();
        let mut spare_each = HashMap::new();
        for device in demands.iter().map(|demand| demand.device) {
            if spare_each.contains_key(&device) {
                continue;
            }
            let account = accounts
                .entry(device)
                .or_insert_with(|| Account { capacity: self.capacity(device), leased: 0 });
            let neighbours: Vec<_> =
                demands.iter().filter(|other| other.device == device).collect();
            let wants = neighbours.iter().map(|other| [other.kv_cache, other.adapters]);
            let takers = wants.filter(|wants| wants.contains(&Want::Spare)).count();
            let spare = self.spare(account, &neighbours, replaced)?;
            spare_each.insert(device, spare / takers.max(1) as u64 / 100 * PLANNED_PERCENT);
        }
        let lease = |Demand { device, weights, kv_cache, adapters, .. }| {
            let spare = spare_each[&device];
            let rest = spare - if adapters == Want::Spare { spare / 4 } else { 0 };
            let kv_cache = Size(kv_cache.or(rest).fixed());
            let adapters = Size(adapters.or(spare / 4).fixed());
            let (_alive, returned) = watch::channel(());
            let share = Share { device, weights: Size(weights), kv_cache, adapters, returned };
            accounts.entry(device).and_modify(|account| account.leased += share.total());
            Lease { accounts: self.accounts.clone(), share, _alive }
        };
        Ok(demands.into_iter().map(lease).collect())
    }

    /// Call it when models have come or gone. Requests get half of what no model has been promised
    /// or has taken, and share the rest with the scratch of forward passes.
    pub fn review(&self) {
        let leased = self.accounts.lock().get(&Device::Cpu).map_or(0, |account| account.leased);
        let resident = resident_memory().map_or(0, |size| size.0);
        let used = (leased + CPU_OVERHEAD).max(resident.saturating_sub(self.ledger.held() as u64));
        let left = host::capacity(self.limit).map_or(USUAL_LEFT, |all| all.saturating_sub(used));
        let limit = self.for_requests.map_or((left / 2).max(LEAST_FOR_REQUESTS), |size| size.0);
        let ceiling = (left / 100 * CEILING_PERCENT).max(limit.saturating_add(LEAST_SCRATCH));
        self.ledger.set_limits(limit as usize, ceiling as usize);
    }

    fn capacity(&self, device: Device) -> Option<u64> {
        match device {
            Device::Cpu => host::capacity(self.limit),
            Device::Cuda(index) => berth_engine::free_gpu_memory(index),
        }
    }

    /// What is left after the weights, and after the sizes that are fixed.
    fn spare(
        &self,
        account: &Account,
        demands: &[&Demand],
        replaced: Option<&[Share]>,
    ) -> Result<u64> {
        let device = demands[0].device;
        let is_only_a_check =
            replaced.is_none() && demands.iter().all(|demand| demand.adapters == Want::Nothing);
        let demands =
            Vec::from_iter(demands.iter().filter(|demand| !(is_only_a_check && demand.is_guess)));
        if is_only_a_check && (demands.is_empty() || account.capacity.is_none()) {
            return Ok(0);
        }
        let capacity = account.capacity.ok_or_else(|| {
            bad_input!("cannot tell how much memory {device} has").advise("set --memory-limit")
        })?;
        let weights: u64 = demands.iter().map(|demand| demand.weights).sum();
        let fixed = demands.iter().flat_map(|demand| [demand.kv_cache, demand.adapters]);
        let fixed = fixed.map(Want::fixed).fold(0, u64::saturating_add);
        let overhead = if device == Device::Cpu { CPU_OVERHEAD } else { GPU_OVERHEAD };
        let needed = fixed.saturating_add(weights + overhead);
        let names = || {
            listed(BTreeSet::from_iter(demands.iter().map(|demand| format!("{:?}", demand.name))))
        };
        let total = Size(capacity);
        let Some(spare) = capacity.checked_sub(needed) else {
            let mut options = vec!["use a device with more memory, or a smaller model"];
            let can_halve = demands.iter().any(|demand| demand.can_halve);
            options.extend(can_halve.then_some("halve the weights with --dtype bf16"));
            options.extend((fixed > 0).then_some("lower --kv-cache-size or --adapter-memory"));
            let has_limit = device == Device::Cpu && self.limit.is_some();
            options.extend(has_limit.then_some("raise --memory-limit"));
            return Err(bad_input!(
                "{device} has {total}, but serving {} needs {}",
                names(),
                Size(needed)
            )
            .advise(format!("of that, the weights take {}", Size(weights)))
            .advise(options.join("; or ")));
        };
        let Some(replaced) = replaced else { return Ok(spare) };

        let no_room = |needed: Size, free: Size| {
            let message =
                format!("{} needs {needed}, and {device} has {free} left of {total}", names());
            Error::new(Kind::OutOfMemory, message).advise("unload a model")
        };
        let taken_over: u64 =
            replaced.iter().filter(|share| share.device == device).map(Share::total).sum();
        let others = account.leased - taken_over;
        if others > spare {
            let free = capacity.saturating_sub(others + overhead);
            return Err(no_room(Size(needed - overhead), Size(free)));
        }
        // What it replaces is still there, and any model may take more than was estimated.
        match free_now(device, capacity) {
            Some(free) if free < weights => Err(no_room(Size(weights), Size(free))),
            _ => Ok(spare - others),
        }
    }
}

impl Demand {
    pub fn of_weights(name: &str, device: Device, weights: u64) -> Self {
        Self {
            name: name.to_owned(),
            device,
            weights,
            can_halve: false,
            is_guess: false,
            kv_cache: Want::Nothing,
            adapters: Want::Nothing,
        }
    }

    /// A model that comes later gets sizes that depend on neither the order nor the other models.
    fn settle(&mut self, replaced: &[Share]) {
        let usual = self.weights.max(LEAST_LATE_CACHE);
        let old = replaced.iter().rfind(|old| old.device == self.device);
        let kept = |size: Option<Size>| size.map(|size| size.0).filter(|&size| size > 0);
        self.kv_cache = self.kv_cache.or(kept(old.map(|old| old.kv_cache)).unwrap_or(usual));
        self.adapters = self.adapters.or(kept(old.map(|old| old.adapters)).unwrap_or(usual / 4));
    }
}

fn free_now(device: Device, capacity: u64) -> Option<u64> {
    berth_engine::return_memory(device);
    match device {
        Device::Cpu => resident_memory().map(|resident| capacity.saturating_sub(resident.0)),
        Device::Cuda(index) => berth_engine::free_gpu_memory(index),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_divide_the_spare_memory_and_give_it_back() {
        let budget = Budget::new(Some(Size(CPU_OVERHEAD + (4000 << 20))), None);
        let weights = |megabytes: u64| Demand::of_weights("a", Device::Cpu, megabytes << 20);
        let decoder = Demand { kv_cache: Want::Spare, adapters: Want::Spare, ..weights(1000) };
        let leases = budget.lease(vec![decoder; 2], None).unwrap();
        // Each gets 80% of half of 2000MB, and a quarter of that is for adapters.
        assert_eq!(leases[1].share.kv_cache, Size(600 << 20));
        assert_eq!(leases[1].share.adapters, Size(200 << 20));

        let refusal = |megabytes: u64, replaced: &[Share]| {
            budget.lease(vec![weights(megabytes)], Some(replaced)).err().map(|error| error.kind)
        };
        assert_eq!(refusal(400, &[]), None);
        assert_eq!(refusal(401, &[]), Some(Kind::OutOfMemory));
        assert_eq!(refusal(401, std::slice::from_ref(&leases[0].share)), None);
        drop(leases);
        assert_eq!(refusal(401, &[]), None);
        assert_eq!(refusal(4001, &[]), Some(Kind::BadInput));
    }
}

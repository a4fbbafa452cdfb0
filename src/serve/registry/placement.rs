//! Turns a model's `devices` into replicas and shards, and keeps the lanes that they run on.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
};

use berth_config::{Degree, Settings};
use berth_core::{
    bad_input,
    device::{Device, DeviceId},
    error::{Result, listed},
};
use berth_engine::{DeviceSlot, Lane};
use berth_runtime::Replica;
use parking_lot::Mutex;

/// Each run of `degree` devices holds one copy of the model.
#[derive(Clone, Default)]
pub struct Placement {
    pub device_ids: Vec<DeviceId>,
    pub degree: usize,
}

impl Placement {
    /// With no devices given, it takes every GPU, or else the CPU.
    pub fn new(given: &[DeviceId], degree: Degree, server: &Settings) -> Result<Self> {
        let mut device_ids = given.to_vec();
        if device_ids.is_empty() {
            device_ids.extend(berth_engine::every_gpu()?.into_iter().map(DeviceId::Whole));
        }
        if device_ids.is_empty() {
            let device = if server.require_gpu { Device::Cuda(0) } else { Device::Cpu };
            device_ids.push(DeviceId::Whole(device));
        }
        for device_id in &device_ids {
            if let Some(index) = device_id.device().gpu() {
                berth_engine::check_gpu(index)?;
            } else if server.require_gpu {
                return Err(bad_input!("--require-gpu is set, but the device is {device_id}")
                    .advise("drop one of them"));
            }
        }
        let degree = if let Degree::Exactly(degree) = degree { degree } else { device_ids.len() };
        if device_ids == [DeviceId::Whole(Device::Cpu)] {
            device_ids = device_ids.repeat(degree);
        }
        if given.is_empty() && device_ids.len() > degree {
            device_ids.truncate(device_ids.len() / degree * degree);
        }
        if !device_ids.len().is_multiple_of(degree) {
            return Err(bad_input!("a tensor-parallel degree of {degree} needs that many devices for each replica, and it has {}", listed(&device_ids))
                .advise("set --devices, in which one may be listed twice"));
        }
        Ok(Self { device_ids, degree })
    }

    pub fn is_on_cpu(&self) -> bool {
        self.device_ids.iter().all(|device_id| device_id.device() == Device::Cpu)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let replica = |device_ids: &[DeviceId]| {
            Vec::from_iter(device_ids.iter().map(DeviceId::to_string)).join("+")
        };
        formatter.write_str(&listed(self.device_ids.chunks(self.degree.max(1)).map(replica)))
    }
}

pub struct Lanes {
    threads: usize,
    cores: Vec<usize>,
    /// How many parts the cores are divided into. It cannot change once a model runs on one.
    cpu_lanes: Mutex<Option<usize>>,
    running: Mutex<HashMap<DeviceId, Lane>>,
}

impl Lanes {
    pub fn new(settings: &Settings) -> Self {
        berth_engine::limit_threads(settings.threads);
        let cores = berth_engine::allowed_cores();
        let cpu_lanes = Mutex::new(settings.cpu_lanes);
        Self { threads: settings.threads, cores, cpu_lanes, running: Mutex::default() }
    }

    /// Call this with the devices of all the models that are loaded together, before [`Self::replicas`].
    pub fn divide_cores(&self, device_ids: impl Iterator<Item = DeviceId>) -> Result<()> {
        let indices = device_ids.filter_map(|device_id| {
            if let DeviceId::CpuLane(index) = device_id { Some(usize::from(index)) } else { None }
        });
        let Some(last) = indices.max() else { return Ok(()) };
        let mut settled = self.cpu_lanes.lock();
        let count = settled.unwrap_or(last + 1);
        let cores = self.cores.len();
        if count > cores {
            return Err(bad_input!("there is no cpu:{}: each lane needs a core of its own, and the process has {cores}", count - 1)
                .advise(if settled.is_some() { "lower --cpu-lanes" } else { "a device may be listed twice, and models may share one" }));
        }
        if last >= count {
            return Err(bad_input!(
                "there is no cpu:{last}: the cores are divided into {count} lanes"
            )
            .advise("raise --cpu-lanes"));
        }
        *settled = Some(count);
        Ok(())
    }

    fn slot(&self, device_id: DeviceId) -> DeviceSlot {
        let DeviceId::CpuLane(index) = device_id else {
            return DeviceSlot::whole(device_id.device(), self.threads);
        };
        let index = usize::from(index);
        let count = self.cpu_lanes.lock().unwrap_or(1);
        let total = self.cores.len();
        let cores = &self.cores[total * index / count..total * (index + 1) / count];
        let threads = (self.threads / count).clamp(1, cores.len());
        DeviceSlot { device_id, threads, cores: cores.into() }
    }

    pub fn replicas(&self, placement: &Placement) -> Result<Vec<Replica>> {
        let replica = |device_ids: &[DeviceId]| {
            // Shards on one device run at the same time, and so divide its threads.
            let slot = |&device_id: &DeviceId| {
                let slot = self.slot(device_id);
                let sharing = device_ids.iter().filter(|other| **other == device_id).count();
                DeviceSlot { threads: (slot.threads / sharing).max(1), ..slot }
            };
            let lane = match self.running.lock().entry(device_ids[0]) {
                Entry::Occupied(lane) => lane.get().clone(),
                Entry::Vacant(place) => {
                    place.insert(Lane::spawn(self.slot(device_ids[0]))?).clone()
                }
            };
            Ok(Replica { lane, slots: device_ids.iter().map(slot).collect() })
        };
        placement.device_ids.chunks(placement.degree.max(1)).map(replica).collect()
    }
}

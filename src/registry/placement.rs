//! Turns a model's `devices` into replicas and shards, and keeps the lanes that they run on.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
};

use parking_lot::Mutex;

use crate::{
    config::{Degree, Device, Settings, Site},
    engine::{self, Lane, Seat},
    error::{Failure, listed},
    handler::Replica,
};

/// Each run of `degree` sites holds one copy of the model.
#[derive(Clone, Default)]
pub struct Placement {
    pub sites: Vec<Site>,
    pub degree: usize,
}

impl Placement {
    /// With no sites given, it takes every GPU, or else the CPU.
    pub fn new(given: &[Site], degree: Degree, server: &Settings) -> Result<Self, Failure> {
        let mut sites = given.to_vec();
        if sites.is_empty() {
            sites.extend(engine::every_gpu()?.into_iter().map(Site::Whole));
        }
        if sites.is_empty() {
            sites.push(Site::Whole(if server.require_gpu { Device::Cuda(0) } else { Device::Cpu }));
        }
        for site in &sites {
            match site.device().gpu() {
                Some(index) => engine::check_gpu(index)?,
                None if server.require_gpu => {
                    return Err(Failure::new(format!(
                        "--require-gpu is set, but the device is {site}"
                    ))
                    .line("drop one of them"));
                }
                None => {}
            }
        }
        let degree = if let Degree::Exactly(degree) = degree { degree } else { sites.len() };
        if sites == [Site::Whole(Device::Cpu)] {
            sites = sites.repeat(degree);
        }
        if given.is_empty() && sites.len() > degree {
            sites.truncate(sites.len() / degree * degree);
        }
        if !sites.len().is_multiple_of(degree) {
            return Err(Failure::new(format!("a tensor-parallel degree of {degree} needs that many devices for each replica, and it has {}", listed(&sites)))
                .line("set --devices, in which one may be listed twice"));
        }
        Ok(Self { sites, degree })
    }

    pub fn is_on_cpu(&self) -> bool {
        self.sites.iter().all(|site| site.device() == Device::Cpu)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let replica = |sites: &[Site]| Vec::from_iter(sites.iter().map(Site::to_string)).join("+");
        formatter.write_str(&listed(self.sites.chunks(self.degree.max(1)).map(replica)))
    }
}

pub struct Lanes {
    threads: usize,
    cores: Vec<usize>,
    /// How many parts the cores are divided into. It cannot change once a model runs on one.
    cpu_lanes: Mutex<Option<usize>>,
    running: Mutex<HashMap<Site, Lane>>,
}

impl Lanes {
    pub fn new(settings: &Settings) -> Self {
        engine::limit_threads(settings.threads);
        let (cpu_lanes, running) = (Mutex::new(settings.cpu_lanes), Mutex::default());
        Self { threads: settings.threads, cores: engine::allowed_cores(), cpu_lanes, running }
    }

    /// Call this with the sites of all the models that are loaded together, before [`Self::replicas`].
    pub fn divide_cores(&self, sites: impl Iterator<Item = Site>) -> Result<(), Failure> {
        let indices = sites.filter_map(|site| {
            if let Site::CpuLane(index) = site { Some(usize::from(index)) } else { None }
        });
        let (Some(last), mut settled) = (indices.max(), self.cpu_lanes.lock()) else {
            return Ok(());
        };
        let (count, cores) = (settled.unwrap_or(last + 1), self.cores.len());
        if count > cores {
            return Err(Failure::new(format!("there is no cpu:{}: each lane needs a core of its own, and the process has {cores}", count - 1))
                .line(if settled.is_some() { "lower --cpu-lanes" } else { "a device may be listed twice, and models may share one" }));
        }
        if last >= count {
            return Err(Failure::new(format!(
                "there is no cpu:{last}: the cores are divided into {count} lanes"
            ))
            .line("raise --cpu-lanes"));
        }
        *settled = Some(count);
        Ok(())
    }

    fn seat(&self, site: Site) -> Seat {
        let Site::CpuLane(index) = site else { return Seat::whole(site.device(), self.threads) };
        let (index, count) = (usize::from(index), self.cpu_lanes.lock().unwrap_or(1));
        let cores =
            &self.cores[self.cores.len() * index / count..self.cores.len() * (index + 1) / count];
        Seat { site, threads: (self.threads / count).clamp(1, cores.len()), cores: cores.into() }
    }

    pub fn replicas(&self, placement: &Placement) -> Result<Vec<Replica>, Failure> {
        let replica = |sites: &[Site]| {
            // Shards on one site run at the same time, and so divide its threads.
            let seat = |&site: &Site| {
                let (seat, sharing) =
                    (self.seat(site), sites.iter().filter(|other| **other == site).count());
                Seat { threads: (seat.threads / sharing).max(1), ..seat }
            };
            let lane = match self.running.lock().entry(sites[0]) {
                Entry::Occupied(lane) => lane.get().clone(),
                Entry::Vacant(place) => place.insert(Lane::spawn(self.seat(sites[0]))?).clone(),
            };
            Ok(Replica { lane, seats: sites.iter().map(seat).collect() })
        };
        placement.sites.chunks(placement.degree.max(1)).map(replica).collect()
    }
}

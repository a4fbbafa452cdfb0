//! Which adapters are in memory, within a count and a size.
//!
//! An adapter that is evicted while requests use it keeps its room until they end.

use std::{collections::HashMap, sync::Arc};

use berth_core::{
    bail,
    error::{Error, Kind, Result},
    units::{Limit, Size},
};
use berth_runtime::{metrics::AdapterMetrics, service::Adapter};
use parking_lot::Mutex;

pub struct Resident {
    pub adapter: Arc<Adapter>,
    pub source: String,
    /// Of the files that it was read from.
    pub stamp: String,
    /// The stamp that the source has had instead, and for how many looks in a row.
    pub new_stamp: Option<String>,
    pub looks: u32,
    pub bytes: u64,
    /// The SHA-256 of its config and then its weights.
    pub version: String,
    /// In seconds since 1970.
    pub loaded_at: u64,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    count: usize,
    bytes: u64,
}

/// One adapter's part of the limits.
pub struct AdapterPermit {
    taken: Arc<Mutex<Usage>>,
    bytes: u64,
}

impl Drop for AdapterPermit {
    fn drop(&mut self) {
        let mut taken = self.taken.lock();
        taken.count -= 1;
        taken.bytes -= self.bytes;
    }
}

pub struct Residency {
    max_count: Limit<usize>,
    pub max_bytes: Size,
    /// Each with the time of its last use.
    by_name: HashMap<String, (Resident, u64)>,
    clock: u64,
    /// By every adapter that is still alive.
    taken: Arc<Mutex<Usage>>,
    metrics: Arc<AdapterMetrics>,
}

impl Residency {
    pub fn new(max_count: Limit<usize>, max_bytes: Size, metrics: Arc<AdapterMetrics>) -> Self {
        let by_name = HashMap::new();
        Self { max_count, max_bytes, by_name, clock: 0, taken: Arc::default(), metrics }
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &Resident)> {
        self.by_name.iter().map(|(name, (resident, _))| (name, resident))
    }

    pub fn peek(&mut self, name: &str) -> Option<&mut Resident> {
        self.by_name.get_mut(name).map(|(resident, _)| resident)
    }

    pub fn touch(&mut self, name: &str) -> Option<Arc<Adapter>> {
        let (resident, used) = self.by_name.get_mut(name)?;
        self.clock += 1;
        *used = self.clock;
        Some(resident.adapter.clone())
    }

    /// A new version keeps the old one's place in the order.
    pub fn insert(&mut self, name: &str, resident: Resident) {
        self.clock += 1;
        let used = self.by_name.get(name).map_or(self.clock, |(_, used)| *used);
        self.by_name.insert(name.to_owned(), (resident, used));
        self.metrics.resident.set(self.by_name.len() as i64);
    }

    pub fn remove(&mut self, name: &str) {
        self.by_name.remove(name);
        self.metrics.resident.set(self.by_name.len() as i64);
    }

    fn fits_beside(&self, others: Usage, bytes: u64) -> bool {
        others.count < self.max_count.value && others.bytes + bytes <= self.max_bytes.0
    }

    fn total(&self, counts: impl Fn(&str) -> bool) -> Usage {
        let mut usage = Usage::default();
        for (_, resident) in self.all().filter(|(name, _)| counts(name)) {
            usage.count += 1;
            usage.bytes += resident.bytes;
        }
        usage
    }

    /// Evicts for an adapter of this name and size: idle ones first, and the least recently used.
    /// `None` means that requests still hold the room. An older version of it serves meanwhile,
    /// over the limits.
    pub fn make_room(
        &mut self,
        name: &str,
        bytes: u64,
        is_pinned: impl Fn(&str) -> bool,
    ) -> Result<Option<AdapterPermit>> {
        let limit = self.max_bytes;
        if !self.fits_beside(Usage::default(), bytes) {
            let size = Size(bytes);
            bail!(
                "it takes {size}, and all adapters may take {limit} (--adapter-memory raises it)"
            );
        }
        if !self.fits_beside(self.total(|other| other != name && is_pinned(other)), bytes) {
            let count = &self.max_count;
            let message = format!(
                "pinned adapters leave no room within {count} and {limit} (--adapter-memory raises it)"
            );
            return Err(Error::new(Kind::OutOfMemory, message));
        }
        let is_replacement = self.by_name.contains_key(name);
        loop {
            let fits_later = self.fits_beside(self.total(|other| other != name), bytes);
            let taken = *self.taken.lock();
            if fits_later && (is_replacement || self.fits_beside(taken, bytes)) {
                break;
            }
            let others =
                self.by_name.iter().filter(|(other, _)| *other != name && !is_pinned(other));
            let ranked = others.map(|(name, (resident, used))| {
                (Arc::strong_count(&resident.adapter) > 1, *used, name)
            });
            // A busy one goes only if it must: it gives no room until its requests end.
            let Some((.., evicted)) =
                ranked.min().filter(|&(is_busy, ..)| !(is_busy && fits_later))
            else {
                return Ok(None);
            };
            self.remove(&evicted.clone());
            self.metrics.evictions.inc();
        }
        let mut taken = self.taken.lock();
        taken.count += 1;
        taken.bytes += bytes;
        Ok(Some(AdapterPermit { taken: self.taken.clone(), bytes }))
    }
}

//! Shards that do the same work at the same time, each but the first on a thread of its own.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
};

use crate::{DeviceSlot, Fault, all_reduce::AllReduce, heap, lane::spawn_on};

type Job<S> = Box<dyn FnOnce(&mut S) -> Result<(), Fault> + Send>;

struct Worker<S> {
    jobs: Sender<Job<S>>,
    outcomes: Receiver<Result<(), Fault>>,
}

pub struct TensorParallelGroup<S> {
    pub first: S,
    others: Vec<Worker<S>>,
}

fn panicked() -> Fault {
    Fault::Rejected("a shard ended in a panic".into())
}

fn guarded<T>(work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(panicked()))
}

impl<S: 'static> TensorParallelGroup<S> {
    pub fn start(
        slots: &[DeviceSlot],
        load: impl Fn(usize, &DeviceSlot) -> Result<S, Fault> + Send + Sync + 'static,
    ) -> Result<Self, Fault> {
        let load = Arc::new(load);
        let mut others = Vec::new();
        for (index, slot) in slots.iter().enumerate().skip(1) {
            let (jobs, pending) = mpsc::channel::<Job<S>>();
            let (report, outcomes) = mpsc::channel();
            let load = load.clone();
            let shard_slot = slot.clone();
            spawn_on(slot, "shard", move || {
                let loaded = load(index, &shard_slot);
                // It holds the checkpoint's files open.
                drop(load);
                _ = report.send(loaded.as_ref().map(drop).map_err(Fault::clone));
                if let Ok(mut shard) = loaded {
                    pending.iter().for_each(|job| _ = report.send(guarded(|| job(&mut shard))));
                    heap::release(shard);
                }
            })?;
            others.push(Worker { jobs, outcomes });
        }
        let first = Self::gather(&others, load(0, &slots[0]))?;
        Ok(Self { first, others })
    }

    /// Returns the first shard's result, once all have finished.
    pub fn run<T>(
        &mut self,
        work: impl Fn(&mut S, &AllReduce) -> Result<T, Fault> + Send + Sync + 'static,
    ) -> Result<T, Fault> {
        let work = Arc::new(work);
        let mut all_reduce = AllReduce::connect(1 + self.others.len()).into_iter();
        let first_end = all_reduce.next().unwrap_or_default();
        for (worker, all_reduce) in self.others.iter().zip(all_reduce) {
            let work = work.clone();
            _ = worker.jobs.send(Box::new(move |shard| work(shard, &all_reduce).map(drop)));
        }
        let outcome = guarded(|| work(&mut self.first, &first_end));
        // If it has failed, the others must not wait for it.
        drop(first_end);
        Self::gather(&self.others, outcome)
    }

    /// Waits for the others. Of several faults, the cause comes before what followed from it.
    fn gather<T>(others: &[Worker<S>], mut outcome: Result<T, Fault>) -> Result<T, Fault> {
        for worker in others {
            let has_cause = outcome.as_ref().is_err_and(|fault| *fault != Fault::ShardLost);
            let reported = worker.outcomes.recv().unwrap_or_else(|_| Err(panicked()));
            if let Err(fault) = reported
                && !has_cause
            {
                outcome = Err(fault);
            }
        }
        outcome
    }
}

impl<S> Drop for TensorParallelGroup<S> {
    /// Their memory counts as free once this returns.
    fn drop(&mut self) {
        for Worker { jobs, outcomes } in self.others.drain(..) {
            drop(jobs);
            _ = outcomes.recv();
        }
    }
}

//! Shards that do the same work at the same time, each but the first on a thread of its own.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
};

use crate::{DeviceSlot, Fault, all_reduce::AllReduce, heap, lane::spawn_on};

type Order<S> = Box<dyn FnOnce(&mut S) -> Result<(), Fault> + Send>;

struct Member<S> {
    orders: Sender<Order<S>>,
    outcomes: Receiver<Result<(), Fault>>,
}

pub struct TensorParallelGroup<S> {
    pub first: S,
    others: Vec<Member<S>>,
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
        let (load, mut others) = (Arc::new(load), Vec::new());
        for (index, slot) in slots.iter().enumerate().skip(1) {
            let ((orders, given), (report, outcomes)) =
                (mpsc::channel::<Order<S>>(), mpsc::channel());
            let (load, own) = (load.clone(), slot.clone());
            spawn_on(slot, "shard", move || {
                let loaded = load(index, &own);
                // It holds the checkpoint's files open.
                drop(load);
                _ = report.send(loaded.as_ref().map(drop).map_err(Fault::clone));
                if let Ok(mut shard) = loaded {
                    given.iter().for_each(|order| _ = report.send(guarded(|| order(&mut shard))));
                    heap::release(shard);
                }
            })?;
            others.push(Member { orders, outcomes });
        }
        let first = Self::gather(&others, load(0, &slots[0]))?;
        Ok(Self { first, others })
    }

    /// Returns the first shard's result, once all have finished.
    pub fn run<T>(
        &mut self,
        work: impl Fn(&mut S, &AllReduce) -> Result<T, Fault> + Send + Sync + 'static,
    ) -> Result<T, Fault> {
        let (work, mut all_reduce) =
            (Arc::new(work), AllReduce::connect(1 + self.others.len()).into_iter());
        let own = all_reduce.next().unwrap_or_default();
        for (member, all_reduce) in self.others.iter().zip(all_reduce) {
            let work = work.clone();
            _ = member.orders.send(Box::new(move |shard| work(shard, &all_reduce).map(drop)));
        }
        let outcome = guarded(|| work(&mut self.first, &own));
        // If it has failed, the others must not wait for it.
        drop(own);
        Self::gather(&self.others, outcome)
    }

    /// Waits for the others. Of several faults, the cause comes before what followed from it.
    fn gather<T>(others: &[Member<S>], mut outcome: Result<T, Fault>) -> Result<T, Fault> {
        for member in others {
            let has_cause = outcome.as_ref().is_err_and(|fault| *fault != Fault::ShardLost);
            match member.outcomes.recv().unwrap_or_else(|_| Err(panicked())) {
                Err(fault) if !has_cause => outcome = Err(fault),
                _ => {}
            }
        }
        outcome
    }
}

impl<S> Drop for TensorParallelGroup<S> {
    /// Their memory counts as free once this returns.
    fn drop(&mut self) {
        for Member { orders, outcomes } in self.others.drain(..) {
            drop(orders);
            _ = outcomes.recv();
        }
    }
}

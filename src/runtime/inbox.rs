//! A model's queue, which callers fill and its replicas empty.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use berth_core::error::{Error, Result};
use berth_engine::Step;
use parking_lot::Mutex;
use tokio::sync::oneshot::{self, error::RecvError};

use crate::{
    Context,
    order::{Order, Rehearsal},
    schedule::{Limits, Next, Queue, Ticket, Waiting},
};

const QUICK: Duration = Duration::from_micros(100);

pub struct Inbox<T> {
    pub context: Arc<Context>,
    /// They pass the queue.
    orders: Mutex<Vec<Order<T>>>,
    queue: Mutex<Queue<T>>,
    closed: AtomicBool,
    was_quick: AtomicBool,
}

/// How a job comes to the model.
#[derive(Clone, Copy)]
pub enum Entry {
    /// It is refused if the queue is full.
    New,
    /// The next piece of a request that is under way.
    Continued,
    /// Every replica must be probed, so this passes the queue, to the one that it names.
    Probe(usize),
}

/// Takes a job out of the queue when its caller has gone.
struct Queued<'a, T: Waiting> {
    inbox: &'a Inbox<T>,
    ticket: Option<Ticket>,
}

impl<T: Waiting> Drop for Queued<'_, T> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.inbox.with_queue(|queue| queue.remove(ticket));
        }
    }
}

impl<T: Waiting> Inbox<T> {
    /// `batch_bytes` is in the unit of [`Waiting::bytes`].
    pub fn new(context: Context, batch_bytes: usize) -> Self {
        let settings = &context.settings;
        let limits = Limits {
            queue_length: settings.max_queue.value,
            batch_rows: settings.max_batch_size,
            batch_bytes,
            batch_requests: context.batch_requests(),
            delay: settings.max_batch_delay,
        };
        Self::with(Arc::new(context), limits)
    }

    /// Another queue of the same model, for jobs that only one replica may take.
    pub fn sibling(&self) -> Self {
        Self::with(self.context.clone(), self.limits())
    }

    fn with(context: Arc<Context>, limits: Limits) -> Self {
        Self {
            context,
            orders: Mutex::default(),
            queue: Mutex::new(Queue::new(limits)),
            closed: AtomicBool::new(false),
            was_quick: AtomicBool::new(false),
        }
    }

    fn with_queue<R>(&self, change: impl FnOnce(&mut Queue<T>) -> R) -> R {
        let mut queue = self.queue.lock();
        let before = queue.len() as i64;
        let result = change(&mut queue);
        self.context.metrics.queue_depth.inc_by(queue.len() as i64 - before);
        result
    }

    /// Queues a job, and waits for the `answer` that it sends.
    pub async fn submit<R>(
        &self,
        job: T,
        entry: Entry,
        answer: oneshot::Receiver<Result<R>>,
        deadline: Instant,
    ) -> Result<R> {
        let ticket = match entry {
            Entry::New => {
                self.context.health.live()?;
                let now = job.arrived();
                let pushed = self.with_queue(|queue| queue.push(job, now));
                Some(pushed.map_err(|_| Error::queue_full(&self.context.settings.max_queue))?)
            }
            Entry::Continued => Some(self.with_queue(|queue| queue.readmit(job))),
            Entry::Probe(replica) => {
                // In front, since an order to panic may wait for long.
                self.orders.lock().insert(0, Order::Run { job, replica });
                None
            }
        };
        self.context.wake();
        let mut queued = Queued { inbox: self, ticket };
        let answer = self.wait_for(answer).await;
        queued.ticket = None;
        match answer {
            Ok(result) => result,
            Err(_) if Instant::now() < deadline => Err(Error::dropped()),
            // The queue drops a job whose deadline has passed.
            Err(_) => Err(Error::deadline(&self.context.settings.request_timeout)),
        }
    }

    /// Waking a thread takes longer than a small model does. So after a quick answer, the next
    /// caller keeps its thread awake for as long again, while that thread's other tasks run.
    async fn wait_for<R>(&self, answer: oneshot::Receiver<R>) -> Result<R, RecvError> {
        let started = Instant::now();
        while self.was_quick.load(Relaxed) && answer.is_empty() && started.elapsed() < QUICK {
            tokio::task::yield_now().await;
        }
        let answer = answer.await;
        self.was_quick.store(started.elapsed() < QUICK, Relaxed);
        answer
    }

    pub fn rehearse_panic(&self, rehearsal: Rehearsal) {
        self.orders.lock().push(Order::Panic(rehearsal));
    }

    /// For a job that was taken, and has more to do after the others have had their turn.
    pub fn readmit(&self, job: T) {
        self.with_queue(|queue| queue.readmit(job));
        self.context.wake();
    }

    /// For a job that was taken, and must be run again before any other.
    pub fn put_back(&self, job: T) {
        self.with_queue(|queue| queue.put_back(job));
        self.context.wake();
    }

    /// The next batch, or else what its task is to do.
    pub fn take(&self, replica: usize) -> Result<Vec<T>, Step> {
        let is_for_replica = |order: &mut Order<T>| match order {
            Order::Run { replica: named, .. } => *named == replica,
            Order::Panic(_) => true,
        };
        let order = self.orders.lock().extract_if(.., is_for_replica).next();
        match order {
            None => self.next_batch(),
            Some(Order::Run { job, .. }) => Ok(vec![job]),
            Some(Order::Panic(rehearsal)) => {
                let batch = self.next_batch();
                match batch {
                    Ok(_) => rehearsal.carry_out(),
                    Err(_) => self.rehearse_panic(rehearsal),
                }
                batch
            }
        }
    }

    fn next_batch(&self) -> Result<Vec<T>, Step> {
        match self.with_queue(|queue| queue.next(Instant::now())) {
            Next::Batch(jobs) => Ok(jobs),
            Next::WaitUntil(due) => Err(Step::Idle(Some(due))),
            Next::Empty if self.is_closed() => Err(Step::Finished),
            Next::Empty => Err(Step::Idle(None)),
        }
    }

    pub fn limits(&self) -> Limits {
        self.queue.lock().limits
    }

    pub fn change_limits(&self, change: impl FnOnce(&mut Limits)) {
        change(&mut self.queue.lock().limits);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Call it once nobody can add a job.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
        self.context.wake();
    }
}

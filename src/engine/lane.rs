//! The thread that owns a device's tensors. Its tasks take turns, in bounded steps.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, TryRecvError},
    },
    thread,
    time::{Duration, Instant},
};

use berth_core::error::Result;
use tokio::sync::oneshot;

use crate::{DeviceSlot, Fault, heap, shim};

pub trait Task: Send {
    fn step(&mut self) -> Step;
}

pub enum Step {
    Worked,
    /// Nothing to do until the lane is woken, or until this time.
    Idle(Option<Instant>),
    Finished,
}

/// As large as a main thread's, which is what libtorch's recursive passes are tested on.
const STACK_SIZE: usize = 8 << 20;
const SHORT_REST: Duration = Duration::from_micros(200);

/// Its thread ends once it has been dropped, and its tasks have finished.
#[derive(Clone)]
pub struct Lane {
    arrivals: mpsc::Sender<Box<dyn Task>>,
    /// After `arrivals`, so that the thread finds them closed when it is woken.
    waker: Waker,
    pub slot: DeviceSlot,
}

/// Unparking alone is not enough: a step that waits on a channel would use up the wake-up.
#[derive(Clone)]
struct Waker {
    thread: thread::Thread,
    is_woken: Arc<AtomicBool>,
}

impl Waker {
    fn wake(&self) {
        self.is_woken.store(true, SeqCst);
        self.thread.unpark();
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        self.wake();
    }
}

impl Lane {
    pub fn spawn(slot: DeviceSlot) -> Result<Self, Fault> {
        let (arrivals, pending) = mpsc::channel();
        let is_woken = Arc::new(AtomicBool::new(false));
        let flag = is_woken.clone();
        let thread = spawn_on(&slot, "lane", move || run(&pending, &flag))?;
        Ok(Self { arrivals, waker: Waker { thread, is_woken }, slot })
    }

    /// Makes a task on a thread of its own, so that the lane's models answer meanwhile.
    pub async fn prepare<T: Send + 'static>(
        &self,
        load: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (report, loaded) = oneshot::channel();
        spawn_on(&self.slot, "load", move || _ = report.send(heap::while_loading(load)))?;
        loaded.await.map_err(|_| Fault::Rejected("loading ended in a panic".into()))?
    }

    /// A task must finish once nobody can give it work.
    pub fn add(&self, task: Box<dyn Task>) {
        _ = self.arrivals.send(task);
        self.wake();
    }

    pub fn wake(&self) {
        self.waker.wake();
    }
}

pub(super) fn spawn_on(
    slot: &DeviceSlot,
    role: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<thread::Thread, Fault> {
    let builder = thread::Builder::new().name(format!("{role}-{}", slot.device_id));
    let slot = slot.clone();
    let spawned = builder.stack_size(STACK_SIZE).spawn(move || {
        slot.confine(0);
        shim::berth_use_threads(slot.threads as i32);
        work();
    });
    let handle =
        spawned.map_err(|error| Fault::Rejected(format!("cannot start a thread: {error}")))?;
    Ok(handle.thread().clone())
}

/// A task, with the lane's time that it has had.
struct Runner {
    task: Box<dyn Task>,
    used: Duration,
    /// Its latest step did work, so it may have more.
    is_busy: bool,
}

impl Runner {
    /// One that has been idle starts from `clock`, and is owed nothing for the time between.
    fn step(&mut self, clock: Duration) -> Step {
        let started = Instant::now();
        // A panic drops the requests of that step, which answers them with an error.
        let step = catch_unwind(AssertUnwindSafe(|| self.task.step())).unwrap_or(Step::Worked);
        self.is_busy = matches!(step, Step::Worked);
        self.used = if self.is_busy { self.used.max(clock) + started.elapsed() } else { clock };
        step
    }
}

/// Each round asks the idle tasks, and steps the busy one that has had the least time. So models
/// share the time evenly, and a request for an idle one waits for about one step of another.
fn run(pending: &mpsc::Receiver<Box<dyn Task>>, is_woken: &AtomicBool) {
    let mut runners: Vec<Runner> = Vec::new();
    let mut clock = Duration::ZERO;
    let mut is_hot = false;
    loop {
        is_woken.store(false, SeqCst);
        match pending.try_recv() {
            Ok(task) => runners.push(Runner { task, used: clock, is_busy: true }),
            Err(TryRecvError::Disconnected) if runners.is_empty() => return,
            Err(_) => {}
        }
        let busy = runners.iter().filter(|runner| runner.is_busy);
        let least = busy.map(|runner| runner.used).min();
        clock = least.unwrap_or(clock);
        let mut deadline = None::<Instant>;
        let finished = runners.extract_if(.., |runner| {
            match (runner.used <= clock).then(|| runner.step(clock)) {
                Some(Step::Finished) => return true,
                Some(Step::Idle(until)) => deadline = deadline.into_iter().chain(until).min(),
                Some(Step::Worked) | None => {}
            }
            false
        });
        finished.for_each(|runner| heap::release(runner.task));
        let has_more = least.is_some() || runners.iter().any(|runner| runner.is_busy);
        match deadline {
            _ if has_more || is_woken.load(SeqCst) => {}
            Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
            None => is_hot = rest(is_woken, is_hot),
        }
    }
}

/// Waking a thread takes longer than a small model does. So a lane whose last rest was short, and
/// `is_hot`, stays awake for as long again. Returns whether this one was short.
fn rest(is_woken: &AtomicBool, is_hot: bool) -> bool {
    let started = Instant::now();
    while !is_woken.load(SeqCst) {
        if is_hot && started.elapsed() < SHORT_REST { thread::yield_now() } else { thread::park() }
    }
    started.elapsed() < SHORT_REST
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Wakes its lane and then parks, as a step does that waits on a channel while a request comes.
    struct Interrupted {
        waker: Waker,
        steps: usize,
        done: mpsc::Sender<()>,
    }

    impl Task for Interrupted {
        fn step(&mut self) -> Step {
            self.steps += 1;
            if self.steps == 5 {
                self.done.send(()).unwrap();
                return Step::Finished;
            }
            self.waker.wake();
            thread::park();
            Step::Idle(None)
        }
    }

    #[test]
    fn a_wake_up_during_a_step_is_not_lost() {
        let (arrivals, pending) = mpsc::channel();
        let (done, finished) = mpsc::channel();
        let is_woken = Arc::new(AtomicBool::new(false));
        thread::spawn(move || {
            let waker = Waker { thread: thread::current(), is_woken: is_woken.clone() };
            let task: Box<dyn Task> = Box::new(Interrupted { waker, steps: 0, done });
            arrivals.send(task).unwrap();
            drop(arrivals);
            run(&pending, &is_woken);
        });
        finished.recv_timeout(Duration::from_secs(30)).unwrap();
    }
}

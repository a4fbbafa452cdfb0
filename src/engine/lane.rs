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

/// Steps it for as long as `allowed`, and at least once. Also returns its longest step.
fn take_turn(task: &mut dyn Task, allowed: Duration) -> (Step, Duration) {
    let started = Instant::now();
    let mut longest = Duration::ZERO;
    loop {
        let before = started.elapsed();
        // A panic drops the requests of that step, which answers them with an error.
        let step = catch_unwind(AssertUnwindSafe(|| task.step())).unwrap_or(Step::Worked);
        let spent = started.elapsed();
        longest = longest.max(spent - before);
        if !matches!(step, Step::Worked) || spent + longest >= allowed {
            return (step, longest);
        }
    }
}

fn run(pending: &mpsc::Receiver<Box<dyn Task>>, is_woken: &AtomicBool) {
    let mut tasks: Vec<Box<dyn Task>> = Vec::new();
    // A turn is as long as the slowest model's step, so that a fast model gets as much time.
    let mut turn = Duration::ZERO;
    loop {
        is_woken.store(false, SeqCst);
        let mut worked = false;
        match pending.try_recv() {
            Ok(task) => {
                tasks.push(task);
                worked = true;
            }
            Err(TryRecvError::Disconnected) if tasks.is_empty() => return,
            Err(_) => {}
        }
        let mut deadline = None::<Instant>;
        let allowed = std::mem::take(&mut turn);
        let finished = tasks.extract_if(.., |task| {
            let (step, longest) = take_turn(task.as_mut(), allowed);
            turn = turn.max(longest);
            match step {
                Step::Worked => worked = true,
                Step::Idle(until) => deadline = deadline.into_iter().chain(until).min(),
                Step::Finished => return true,
            }
            false
        });
        finished.for_each(heap::release);
        match deadline {
            _ if worked || is_woken.load(SeqCst) => {}
            Some(at) => thread::park_timeout(at.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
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

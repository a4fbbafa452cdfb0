//! The thread that owns a device's tensors. Its tasks take turns, one bounded step each.

use std::{
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{self, TryRecvError},
    thread,
    time::Instant,
};

use tokio::sync::oneshot;

use super::{Fault, heap};
use crate::error::Failure;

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
    thread: WakeOnDrop,
    /// How many threads one operation may use.
    pub threads: usize,
}

#[derive(Clone)]
struct WakeOnDrop(thread::Thread);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.unpark();
    }
}

impl Lane {
    pub fn spawn(name: impl Display, threads: usize) -> Result<Self, Fault> {
        let (arrivals, pending) = mpsc::channel();
        let builder = thread::Builder::new().name(format!("lane-{name}")).stack_size(STACK_SIZE);
        let handle = builder.spawn(move || {
            // libtorch keeps this count for each thread.
            tch::set_num_threads(threads.try_into().unwrap_or(i32::MAX));
            run(&pending);
        });
        Ok(Self {
            arrivals,
            thread: WakeOnDrop(handle.map_err(no_thread)?.thread().clone()),
            threads,
        })
    }

    /// Makes a task on a thread of its own, so that the lane's models answer meanwhile, and then
    /// hands it over. A task must finish once nobody can give it work.
    pub async fn start<T: Send + 'static>(
        &self,
        load: impl FnOnce() -> Result<(Box<dyn Task>, T), Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (report, loaded) = oneshot::channel();
        let builder = thread::Builder::new().name("load".into()).stack_size(STACK_SIZE);
        let spawned = builder.spawn(move || _ = report.send(load()));
        spawned.map_err(no_thread)?;
        let (task, facts) =
            loaded.await.map_err(|_| Fault::Rejected("loading ended in a panic".into()))??;
        self.add(task);
        Ok(facts)
    }

    pub fn add(&self, task: Box<dyn Task>) {
        _ = self.arrivals.send(task);
        self.wake();
    }

    pub fn wake(&self) {
        self.thread.0.unpark();
    }
}

fn no_thread(error: std::io::Error) -> Fault {
    Fault::Rejected(format!("cannot start a thread: {error}"))
}

fn run(pending: &mpsc::Receiver<Box<dyn Task>>) {
    let mut tasks: Vec<Box<dyn Task>> = Vec::new();
    loop {
        let mut worked = false;
        match pending.try_recv() {
            Ok(task) => {
                tasks.push(task);
                worked = true;
            }
            Err(TryRecvError::Disconnected) if tasks.is_empty() => return,
            Err(_) => {}
        }
        let mut alarm: Option<Instant> = None;
        let finished = tasks.extract_if(.., |task| {
            // A panic drops the requests of that step, which answers them with an error.
            match catch_unwind(AssertUnwindSafe(|| task.step())).unwrap_or(Step::Worked) {
                Step::Worked => worked = true,
                Step::Idle(until) => alarm = alarm.into_iter().chain(until).min(),
                Step::Finished => return true,
            }
            false
        });
        finished.for_each(heap::release);
        match alarm {
            _ if worked => {}
            Some(alarm) => thread::park_timeout(alarm.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

//! The thread that owns a device's tensors. Its tasks take turns, one bounded step each.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{self, TryRecvError},
    thread,
    time::Instant,
};

use tokio::sync::oneshot;

use super::{Fault, heap};
use crate::config::Device;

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

#[derive(Clone)]
pub struct Lane {
    arrivals: mpsc::Sender<Box<dyn Task>>,
    thread: thread::Thread,
    /// How many threads one operation may use.
    pub threads: usize,
}

impl Lane {
    pub fn spawn(device: Device, threads: usize) -> std::io::Result<Self> {
        let (arrivals, pending) = mpsc::channel();
        let builder = thread::Builder::new().name(format!("lane-{device}")).stack_size(STACK_SIZE);
        let handle = builder.spawn(move || {
            // libtorch keeps this count for each thread.
            tch::set_num_threads(threads.try_into().unwrap_or(i32::MAX));
            run(&pending);
        })?;
        Ok(Self { arrivals, thread: handle.thread().clone(), threads })
    }

    /// Makes a task on a thread of its own, so that the lane's models answer meanwhile, and then
    /// hands it over. A task must finish once nobody can give it work.
    pub async fn start<T: Send + 'static>(
        &self,
        load: impl FnOnce() -> Result<(Box<dyn Task>, T), Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (report, loaded) = oneshot::channel();
        let builder = thread::Builder::new().name("load".into()).stack_size(STACK_SIZE);
        let spawned = builder.spawn(move || _ = report.send(load()));
        spawned.map_err(|error| Fault::Rejected(format!("cannot start a thread: {error}")))?;
        let (task, facts) =
            loaded.await.map_err(|_| Fault::Rejected("loading ended in a panic".into()))??;
        _ = self.arrivals.send(task);
        self.wake();
        Ok(facts)
    }

    pub fn wake(&self) {
        self.thread.unpark();
    }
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

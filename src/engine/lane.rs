//! The thread that owns a device's tensors. Its tasks take turns, one bounded step each.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::mpsc::{self, TryRecvError},
    thread,
    time::Instant,
};

use crate::config::Device;

pub trait Task {
    fn step(&mut self) -> Step;
}

pub enum Step {
    Worked,
    /// Nothing to do until the lane is woken, or until this time.
    Idle(Option<Instant>),
    Finished,
}

/// Makes a task on the lane, where its tensors must live.
type Start = Box<dyn FnOnce() -> Option<Box<dyn Task>> + Send>;

#[derive(Clone)]
pub struct Lane {
    starts: mpsc::Sender<Start>,
    thread: thread::Thread,
    /// How many threads one operation may use.
    pub threads: usize,
}

impl Lane {
    pub fn spawn(device: Device, threads: usize) -> std::io::Result<Self> {
        let (starts, pending) = mpsc::channel();
        // As large as a main thread's, which is what libtorch's recursive passes are tested on.
        let builder = thread::Builder::new().name(format!("lane-{device}")).stack_size(8 << 20);
        let handle = builder.spawn(move || {
            // libtorch keeps this count for each thread.
            tch::set_num_threads(threads.try_into().unwrap_or(i32::MAX));
            run(&pending);
        })?;
        Ok(Self { starts, thread: handle.thread().clone(), threads })
    }

    pub fn start(&self, start: impl FnOnce() -> Option<Box<dyn Task>> + Send + 'static) {
        // If the lane has gone, whoever waits on `start` sees it dropped.
        _ = self.starts.send(Box::new(start));
        self.wake();
    }

    pub fn wake(&self) {
        self.thread.unpark();
    }
}

fn run(pending: &mpsc::Receiver<Start>) {
    let mut tasks: Vec<Box<dyn Task>> = Vec::new();
    loop {
        let mut worked = false;
        match pending.try_recv() {
            Ok(start) => {
                tasks.extend(catch_unwind(AssertUnwindSafe(start)).ok().flatten());
                worked = true;
            }
            Err(TryRecvError::Disconnected) if tasks.is_empty() => return,
            Err(_) => {}
        }
        let mut alarm: Option<Instant> = None;
        tasks.retain_mut(|task| {
            // A panic drops the requests of that step, which answers them with an error.
            match catch_unwind(AssertUnwindSafe(|| task.step())).unwrap_or(Step::Worked) {
                Step::Worked => worked = true,
                Step::Idle(until) => alarm = alarm.into_iter().chain(until).min(),
                Step::Finished => return false,
            }
            true
        });
        match alarm {
            _ if worked => {}
            Some(alarm) => thread::park_timeout(alarm.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

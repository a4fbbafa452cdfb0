//! A worker that runs users' hooks around a model that berth runs itself. It has many requests at
//! once, and asks for each one's text. `handlers/berth/_hooks/worker.py` is the other side.

use std::{
    collections::HashMap,
    io::{ErrorKind, Write},
    os::unix::net::UnixStream,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    time::{Duration, Instant},
};

use berth_config::ModelSettings;
use berth_core::{
    error::{Error, Kind, Result},
    raw::{Message, Reply},
};
use berth_store::Store;
use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream::BoxStream};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{runtime::Handle, sync::oneshot, task::JoinHandle};

use super::{
    frames::{self, Entry, Outcome},
    job::Job,
    launch::Launch,
    process::{Lost, Process},
};
use crate::{
    metrics::ModelMetrics,
    service::{Call, Generate, HookService},
};

const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// Dropping it ends the worker.
pub struct Hooks {
    shared: Arc<Shared>,
    has_ping: bool,
}

struct Shared {
    launch: Launch,
    settings: ModelSettings,
    metrics: Arc<ModelMetrics>,
    state: Mutex<State>,
    is_closed: AtomicBool,
    /// Keeps the worker's packages in the cache.
    _files: Store,
}

struct State {
    /// Frames for the worker that runs, or for the one that is starting.
    frames: Sender<[Bytes; 2]>,
    calls: HashMap<u64, OpenCall>,
    last_number: u64,
    /// Why the latest start has failed.
    failure: Option<Error>,
}

struct OpenCall {
    job: Job,
    generate: Generate,
    runtime: Handle,
    generations: HashMap<u64, Running>,
}

struct Running(JoinHandle<()>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FromWorker {
    Replies(Vec<Outcome>),
    Generate {
        call: u64,
        generation: u64,
        as_lmi: bool,
    },
    Stop {
        call: u64,
        generation: u64,
    },
    /// Its event loop still turns.
    Alive {},
}

fn send(frames: &Sender<[Bytes; 2]>, header: &Value, body: Bytes) {
    let start = frames::start(header, std::slice::from_ref(&body));
    // If the worker has gone, its calls have failed already.
    _ = frames.send([start.into(), body]);
}

impl Hooks {
    /// This blocks until the hooks are loaded.
    pub fn start(
        launch: Launch,
        settings: ModelSettings,
        metrics: Arc<ModelMetrics>,
        files: Store,
    ) -> Result<Self> {
        let (process, facts) = Process::start(&launch)?;
        let (frames, waiting) = mpsc::channel();
        let state =
            Mutex::new(State { frames, calls: HashMap::new(), last_number: 0, failure: None });
        let is_closed = AtomicBool::new(false);
        let shared =
            Arc::new(Shared { launch, settings, metrics, state, is_closed, _files: files });
        let supervised = shared.clone();
        spawn("hooks", move || supervised.supervise(process, waiting))?;
        Ok(Self { shared, has_ping: facts["has_ping"] == true })
    }

    fn open(
        &self,
        message: Message,
        call: Call,
        generate: Generate,
    ) -> Result<oneshot::Receiver<Result<Reply>>> {
        self.ready()?;
        let settings = &self.shared.settings;
        let mut state = self.shared.state.lock();
        if state.calls.len() >= settings.max_queue.value.saturating_add(settings.max_batch_size) {
            return Err(Error::queue_full(&settings.max_queue));
        }
        state.last_number += 1;
        let number = state.last_number;
        let header = json!({"call": number, "request": Entry::of(&message, &mut Vec::new())});
        send(&state.frames, &header, message.body.clone());
        let (reply, answer) = oneshot::channel();
        let job = Job::new(message, call, reply);
        let open =
            OpenCall { job, generate, runtime: Handle::current(), generations: HashMap::new() };
        state.calls.insert(number, open);
        Ok(answer)
    }
}

impl HookService for Hooks {
    fn ready(&self) -> Result<()> {
        self.shared.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    fn has_ping(&self) -> bool {
        self.has_ping
    }

    fn call(
        &self,
        message: Message,
        call: Call,
        generate: Generate,
    ) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            self.open(message, call, generate)?.await.unwrap_or_else(|_| Err(Error::dropped()))
        })
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
    }
}

impl Shared {
    fn supervise(&self, first: Process, mut waiting: Receiver<[Bytes; 2]>) {
        let model = &self.launch.model;
        let mut started: Result<_> = Ok(first);
        loop {
            let (error, is_lasting) = match started {
                Ok(process) => {
                    self.state.lock().failure = None;
                    let Err(lost) = self.exchange(process, waiting) else { return };
                    self.metrics.worker_restarts().inc();
                    (lost.as_error(&self.settings.python.timeout), false)
                }
                Err(error) => {
                    let error = error.under(format!("model {model:?} cannot start its hooks"));
                    (error.with_kind(Kind::Unavailable), true)
                }
            };
            tracing::warn!(model, "{error}, and another is started");
            waiting = self.fail_all(&error, is_lasting);
            if is_lasting {
                std::thread::sleep(RESTART_PAUSE);
            }
            if self.is_closed.load(Relaxed) {
                return;
            }
            started = Process::start(&self.launch).map(|(process, _)| process);
        }
    }

    /// Returns the frames of the calls that come from now on.
    fn fail_all(&self, error: &Error, is_lasting: bool) -> Receiver<[Bytes; 2]> {
        let (frames, waiting) = mpsc::channel();
        let mut state = self.state.lock();
        state.frames = frames;
        state.failure = is_lasting.then(|| error.clone());
        state.calls.drain().for_each(|(_, mut open)| open.job.fail(error.clone()));
        waiting
    }

    /// Ends well only once nobody holds the hooks.
    fn exchange(&self, mut process: Process, waiting: Receiver<[Bytes; 2]>) -> Result<(), Lost> {
        let socket = process.second_socket().map_err(|error| Lost::Died(error.to_string()))?;
        spawn("hooks-writer", move || write_all(socket, &waiting))
            .map_err(|error| Lost::Died(error.to_string()))?;
        let timeout = &self.settings.request_timeout;
        while !self.is_closed.load(Relaxed) {
            // An idle worker speaks twice a second.
            let patience = self.settings.python.timeout.value + Duration::from_millis(500);
            let (header, mut parts) = process.receive(Instant::now() + patience)?;
            let State { frames, calls, .. } = &mut *self.state.lock();
            let cancel = |number: u64| send(frames, &json!({"call": number}), Bytes::new());
            match header {
                FromWorker::Replies(replies) => {
                    for mut outcome in replies {
                        let content = outcome.take(&mut parts);
                        let number = outcome.index as u64;
                        let Some(mut open) = calls.remove(&number) else { continue };
                        let goes_on = outcome.goes_on;
                        open.job.deliver(outcome, content, timeout);
                        match (goes_on, open.job.is_abandoned) {
                            (true, true) => cancel(number),
                            (true, false) => _ = calls.insert(number, open),
                            (false, _) => {}
                        }
                    }
                }
                FromWorker::Generate { call, generation, as_lmi } => {
                    let Some(open) = calls.get_mut(&call) else { continue };
                    let pieces = parts.map(|body| (open.generate)(body, as_lmi));
                    let header = json!({"call": call, "generation": generation});
                    let running = open.runtime.spawn(forward(pieces, header, frames.clone()));
                    open.generations.insert(generation, Running(running));
                }
                FromWorker::Stop { call, generation } => {
                    calls.get_mut(&call).and_then(|open| open.generations.remove(&generation));
                }
                FromWorker::Alive {} => {
                    let now = Instant::now();
                    for (number, mut open) in calls.extract_if(|_, open| !open.job.is_awaited(now))
                    {
                        open.job.fail(Error::deadline(timeout));
                        cancel(number);
                    }
                }
            }
        }
        Ok(())
    }
}

/// An empty piece ends them.
async fn forward(
    pieces: Result<BoxStream<'static, Result<Bytes>>>,
    mut header: Value,
    frames: Sender<[Bytes; 2]>,
) {
    let each = async {
        let mut pieces = pieces?;
        while let Some(piece) = pieces.next().await {
            send(&frames, &header, piece?);
        }
        Ok::<_, Error>(())
    };
    if let Err(error) = each.await {
        header["error"] = json!([error.to_string(), error.status()]);
    }
    send(&frames, &header, Bytes::new());
}

fn write_all(mut socket: UnixStream, frames: &Receiver<[Bytes; 2]>) {
    for part in frames.iter().flatten() {
        let mut rest = &part[..];
        while !rest.is_empty() {
            match socket.write(rest) {
                Ok(count) => rest = &rest[count..],
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(_) => return,
            }
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map(drop).map_err(|error| Error::internal(format!("cannot start a thread: {error}")))
}

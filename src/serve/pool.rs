//! Keeps decoding, tokenising and encoding off the I/O threads, so that health stays prompt.
//!
//! Work passes three gates, each of which lets through as many as there are threads, in order of
//! arrival: its request's, its model's and the server's. So requests take turns within a model, and
//! models within the server. Short work has gates and threads of its own.

use std::sync::{
    LazyLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use berth_core::error::{Error, Kind, Result};
use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
};

/// A byte costs about this many times more to tokenise than to parse.
pub const TOKENISING_COST: usize = 32;
/// Up to this size, the work takes well under a millisecond.
pub const INLINE_BYTES: usize = 32 << 10;
/// A task of tokio's has 128 such turns before it must give way.
const BYTES_OF_A_TURN: usize = 512;
/// Up to this size, it takes a few.
const SHORT_BYTES: usize = 256 << 10;
const LONG_NICENESS: i32 = 10;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
static SERVER: LazyLock<Gates> = LazyLock::new(Gates::default);
/// Only its blocking threads are used. They give way to lanes and to I/O, which small requests wait for.
static FOR_LONG_WORK: LazyLock<Option<Runtime>> = LazyLock::new(|| {
    let give_way = || _ = rustix::process::nice(LONG_NICENESS);
    Builder::new_current_thread().thread_name("long-work").on_thread_start(give_way).build().ok()
});

/// For short work, and for long work.
struct Gates([Semaphore; 2]);

impl Default for Gates {
    fn default() -> Self {
        Self([Semaphore::new(*THREADS), Semaphore::new(*THREADS)])
    }
}

/// One model's way into the pool.
pub struct ModelTurns {
    gates: Gates,
    admitted: Semaphore,
}

/// One request's way into the pool.
#[derive(Default)]
pub struct RequestTurns {
    gates: Gates,
    is_admitted: AtomicBool,
}

impl ModelTurns {
    pub fn new(waiting: usize) -> Self {
        let admitted = THREADS.saturating_add(waiting).min(Semaphore::MAX_PERMITS);
        Self { gates: Gates::default(), admitted: Semaphore::new(admitted) }
    }
}

/// Runs work that goes through about `bytes`. If `may_refuse`, a request's first work is refused
/// when too many wait already.
pub async fn run<T: Send + 'static>(
    request: &RequestTurns,
    model: &ModelTurns,
    may_refuse: bool,
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes <= INLINE_BYTES {
        // Many records add up, so their task gives way now and then to its thread's others.
        for _ in 0..bytes.div_ceil(BYTES_OF_A_TURN) {
            tokio::task::coop::consume_budget().await;
        }
        return work();
    }
    let is_new = may_refuse && !request.is_admitted.load(Relaxed);
    let message = "too many large bodies wait to be decoded (--max-queue raises the limit)";
    let admission = is_new.then(|| model.admitted.try_acquire()).transpose();
    let _admission = admission.map_err(|_| Error::new(Kind::Full, message))?;
    request.is_admitted.store(true, Relaxed);

    let length = usize::from(bytes > SHORT_BYTES);
    let _request_turn = request.gates.0[length].acquire().await;
    let _model_turn = model.gates.0[length].acquire().await;
    let thread = SERVER.0[length].acquire().await;
    let work = move || {
        // It goes with the work, which cannot be stopped once it has begun.
        let _thread = thread;
        work()
    };
    let task = match FOR_LONG_WORK.as_ref().filter(|_| bytes > SHORT_BYTES) {
        Some(runtime) => runtime.spawn_blocking(work),
        None => tokio::task::spawn_blocking(work),
    };
    task.await.map_err(|_| Error::internal("a codec failed unexpectedly"))?
}

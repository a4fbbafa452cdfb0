//! berth serves PyTorch models on SageMaker and KServe. docs/architecture.md has the map.

mod cli;

use berth_runtime::python::{ISOLATED_WORKER, run_isolated};

/// A request is made on one thread and freed on another, which glibc's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    berth_engine::prepare();
    if std::env::args_os().nth(1).is_some_and(|first| first == ISOLATED_WORKER) {
        berth_engine::exit(run_isolated().is_err().into())
    }
    berth_engine::exit(cli::run())
}

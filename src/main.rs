//! berth serves PyTorch models on SageMaker and KServe. docs/architecture.md has the map.

mod adapter;
mod api;
mod checkpoint;
mod cli;
mod codec;
mod config;
mod engine;
mod error;
mod generation;
mod handler;
mod health;
mod hosted;
mod metrics;
mod registry;
mod schedule;
mod servable;
mod store;
mod task;
mod tensor;
mod text;
mod workflow;

/// A request is made on one thread and freed on another, which glibc's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    engine::prepare();
    engine::exit(cli::run())
}

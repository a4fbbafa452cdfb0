//! berth serves PyTorch models on SageMaker and KServe. docs/architecture.md has the map.

mod api;
mod cli;
mod codec;
mod config;
mod engine;
mod error;
mod handler;
mod health;
mod metrics;
mod registry;
mod schedule;
mod servable;
mod store;
mod tensor;
mod text;

fn main() {
    engine::exit(cli::run())
}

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

/// Every run tries the same cases, unless PROPTEST_RNG_SEED asks for others.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let usual = Config::default();
    let rng_seed =
        if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(0) } else { usual.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..usual }
}

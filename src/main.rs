//! berth serves PyTorch models on SageMaker and KServe. docs/architecture.md has the map.

mod cli;

/// A request is made on one thread and freed on another, which glibc's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    berth_engine::prepare();
    berth_engine::exit(cli::run())
}

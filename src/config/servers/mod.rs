//! Other servers' launch lines. Each server is a table, in a file of its own.

mod apply;
mod choice;
mod entry;
mod hugging_face;
mod kserve;
mod page;
mod tei;
mod tgi;
mod torchserve;
mod triton;
mod vllm;

pub use apply::{add_variable, is_foreign, take_flags};
pub use choice::{Choice, choose, owners_of};
pub use entry::Like;
use entry::Server;
pub use kserve::STOCK_FLAGS;
pub use page::markdown;
pub use tgi::lora_adapters;

/// Of those that fit a launch line, the first is taken.
pub const SERVERS: [&Server; 6] = [
    &vllm::SERVER,
    &tgi::SERVER,
    &tei::SERVER,
    &triton::SERVER,
    &kserve::SERVER,
    &torchserve::SERVER,
];

pub fn named(name: &str) -> Option<&'static Server> {
    SERVERS
        .into_iter()
        .find(|server| server.name.eq_ignore_ascii_case(name) || server.program == Some(name))
}

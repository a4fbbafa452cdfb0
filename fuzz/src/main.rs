//! Feeds one of berth's own parsers, named in PARSER. berth is a binary that links libtorch, so its
//! plain-data modules are compiled here again, without the rest.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../src/adapter.rs"]
mod adapter;
#[path = "../../src/codec/mod.rs"]
mod codec;
#[path = "../../src/config/mod.rs"]
mod config;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/generation.rs"]
mod generation;
#[path = "../../src/api/grpc/cost.rs"]
mod grpc_cost;
#[path = "../../src/hosted.rs"]
mod hosted;
#[path = "../../src/api/media.rs"]
mod media;
#[path = "../../src/checkpoint/package.rs"]
mod package;
#[path = "../../src/checkpoint/pickle.rs"]
mod pickle;
#[path = "../../src/servable.rs"]
mod servable;
#[path = "../../src/task.rs"]
mod task;
#[path = "../../src/tensor/mod.rs"]
mod tensor;
#[path = "../../src/text.rs"]
mod text;
#[path = "../../src/workflow/mod.rs"]
mod workflow;

mod checkpoint {
    /// An adapter's tokenizer, which no parser here looks into.
    pub struct Kit;
}
mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| targets::named(&std::env::var("PARSER").unwrap_or_default()));

libfuzzer_sys::fuzz_target!(|data: &[u8]| TARGET(data));

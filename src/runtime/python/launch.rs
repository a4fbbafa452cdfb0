//! Which program a worker runs, where, and what it is told first.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use berth_core::{
    error::{Error, Result},
    memory::Ledger,
    units::Limit,
};
use berth_engine::DeviceSlot;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::package::Interpreter;
use crate::Context;

#[derive(Clone)]
pub enum Program {
    Python(Interpreter),
    Hooks(Interpreter),
    /// berth itself, with a folder for what libtorch unpacks, since a worker is killed to end it.
    Berth(Arc<TempDir>),
}

/// All that it takes to start a worker, as often as need be.
#[derive(Clone)]
pub struct Launch {
    pub program: Program,
    pub model: String,
    pub folder: PathBuf,
    pub slot: DeviceSlot,
    pub load_timeout: Limit<Duration>,
    /// The first frame, which each program reads into its own `Setup`.
    pub setup: Value,
    /// What the worker was given of the memory budget. The ledger counts what it takes beyond that.
    pub allowance: u64,
    pub ledger: Arc<Ledger>,
}

impl Launch {
    /// For a compiled package that could abort the process that runs it.
    pub fn of_package(file: &Path, slot: DeviceSlot, context: &Context) -> Result<Self> {
        let scratch = TempDir::new().map_err(|error| Error::io(&std::env::temp_dir(), error))?;
        let ledger = context.ledger.clone();
        Ok(Self {
            program: Program::Berth(scratch.into()),
            model: context.name.clone(),
            folder: PathBuf::new(),
            load_timeout: context.settings.load_timeout.clone(),
            setup: json!({"file": file.to_string_lossy(), "threads": slot.threads, "max_scratch": ledger.ceiling()}),
            slot,
            allowance: u64::MAX,
            ledger,
        })
    }
}

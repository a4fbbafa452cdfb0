//! The settings of a model that runs in Python.

use std::time::Duration;

use berth_core::{error::Result, units::Limit};

use crate::{Layers, Origin, values};

#[derive(Clone)]
pub struct PythonSettings {
    pub wants_pipeline: bool,
    pub workers: Option<usize>,
    /// Another server's count, with where it came from. It was chosen for some other machine.
    pub usual_workers: Option<(usize, Origin)>,
    pub timeout: Limit<Duration>,
    pub takes_whole_bodies: bool,
}

impl PythonSettings {
    pub(super) fn read(layers: &Layers) -> Result<Self> {
        let has_worker_timeout = layers.origin_of("worker-timeout").is_some();
        let timeout = if has_worker_timeout { "worker-timeout" } else { "request-timeout" };
        let usual_workers = layers.optional("usual-workers", values::count_from_zero)?;
        Ok(Self {
            wants_pipeline: layers.required("pipeline", values::boolean)?,
            workers: layers.optional("python-workers", values::threads)?,
            usual_workers: usual_workers.zip(layers.origin_of("usual-workers").cloned()),
            timeout: layers.limit(timeout, values::timeout)?,
            takes_whole_bodies: layers.required("whole-bodies", values::boolean)?,
        })
    }
}

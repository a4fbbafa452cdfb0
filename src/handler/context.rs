//! What a model needs from the rest of the process.

use std::sync::Arc;

use crate::{
    config::{Device, ModelSettings},
    engine::{Fault, Lane},
    error::Failure,
    health::Health,
    metrics::ModelMetrics,
};

pub struct Context {
    pub name: String,
    pub settings: ModelSettings,
    pub device: Device,
    pub lane: Lane,
    pub metrics: Arc<ModelMetrics>,
    pub health: Arc<Health>,
    /// Its part of the memory budget. The lane's task holds it until its tensors are freed.
    pub _lease: Box<dyn Send + Sync>,
}

impl Context {
    /// Fails health if this fault has ruined the device.
    pub(super) fn note(&self, fault: &Fault) {
        if let Fault::DeviceLost(_) = fault {
            let failure = Failure::new(format!("model {:?} can no longer answer", self.name));
            self.health.report_broken(failure.line(fault));
        }
    }
}

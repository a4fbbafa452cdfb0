//! A call of a model that takes tensors, which a GPU may still be running.

use std::sync::Arc;

use berth_core::{
    device::Device,
    infer::{Layout, Response},
};

use crate::{
    device,
    nvidia::driver::{self, Context, DEFAULT_STREAM},
    options::Result,
    shim::Event,
    transfer,
};

pub enum Forward {
    Done(Response),
    Running(Running),
}

pub struct Running {
    device: Device,
    arrival: driver::Event,
    layout: Arc<Layout>,
    /// In pinned memory, which the GPU has yet to fill.
    outputs: Vec<Event>,
}

fn respond(layout: Arc<Layout>, outputs: &[Event]) -> Result<Response> {
    Ok(Response { layout, tensors: outputs.iter().map(transfer::to_host).collect::<Result<_>>()? })
}

impl Forward {
    pub(crate) fn new(device: Device, layout: Arc<Layout>, outputs: Vec<Event>) -> Result<Self> {
        let Some(gpu) = device.gpu() else { return respond(layout, &outputs).map(Self::Done) };
        let arrival = driver::Event::record(Context::of(gpu.into())?, DEFAULT_STREAM)?;
        Ok(Self::Running(Running { device, arrival, layout, outputs }))
    }

    pub fn finish(self) -> Result<Response> {
        match self {
            Self::Done(response) => Ok(response),
            Self::Running(running) => {
                running.arrival.wait().map_err(|fault| device::diagnose(running.device, fault))?;
                respond(running.layout, &running.outputs)
            }
        }
    }
}

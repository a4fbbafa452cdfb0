//! A result on its way to the host, which can do other work meanwhile.

use tch::{Kind, Tensor};

use crate::{
    nvidia::driver::{Context, DEFAULT_STREAM, Event},
    options::Result,
};

pub struct Download {
    on_host: Tensor,
    /// `None` on a CPU.
    arrival: Option<Event>,
}

impl Download {
    pub fn start(tensor: &Tensor, kind: Kind) -> Result<Self> {
        let tensor = tensor.f_to_kind(kind)?.f_contiguous()?;
        let tch::Device::Cuda(index) = tensor.device() else {
            return Ok(Self { on_host: tensor, arrival: None });
        };
        let on_host = tensor.f_to_device_(tch::Device::Cpu, kind, true, false)?;
        Ok(Self { on_host, arrival: Some(Event::record(Context::of(index)?, DEFAULT_STREAM)?) })
    }

    /// It waits only for the work that came before it.
    pub fn finish(self) -> Result<Tensor> {
        self.arrival.as_ref().map_or(Ok(()), Event::wait)?;
        Ok(self.on_host)
    }
}

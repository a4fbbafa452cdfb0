//! Turns a step's logits into tokens, on the device that has them.

use berth_core::sampling::{Pick, Picked};
use tch::{Kind, Tensor};

use crate::{
    cuda::kernels::sampling::Sample,
    download::Download,
    options::{Result, TensorOptions},
    sampling::{host, libtorch, results},
    transfer,
};

pub enum Sampler {
    /// Its logits are kept between steps, since fresh memory of this size costs more than the copy.
    Host(Vec<f32>),
    Libtorch,
    Kernel(Sample),
}

pub enum Picking {
    Done(Vec<Picked>),
    OnDevice { results: Tensor, download: Download },
}

impl Sampler {
    pub fn start(
        &mut self,
        logits: &Tensor,
        picks: &[Pick],
        earlier: Option<&Tensor>,
        options: TensorOptions,
    ) -> Result<Picking> {
        let results = match self {
            Self::Host(buffer) => {
                let rows =
                    transfer::to_floats(logits, buffer)?.chunks_exact(logits.size2()?.1 as usize);
                return Ok(Picking::Done(
                    rows.zip(picks).map(|(row, pick)| host::pick(row, pick)).collect(),
                ));
            }
            Self::Libtorch => libtorch::pick(logits, picks, options)?,
            Self::Kernel(kernel) => kernel.pick(logits, picks, earlier)?,
        };
        Ok(Picking::OnDevice { download: Download::start(&results, Kind::Int)?, results })
    }
}

impl Picking {
    pub fn on_device(&self) -> Option<Tensor> {
        if let Self::OnDevice { results, .. } = self { Some(results.shallow_clone()) } else { None }
    }

    pub fn finish(self, picks: &[Pick]) -> Result<Vec<Picked>> {
        match self {
            Self::Done(picked) => Ok(picked),
            Self::OnDevice { download, .. } => results::read(&download.finish()?, picks),
        }
    }
}

//! Turns a step's logits into tokens, on the device that has them.

use std::sync::OnceLock;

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
    Host,
    Libtorch,
    Kernel(Sample),
}

pub enum Picking {
    Done(Vec<Picked>),
    OnDevice { results: Tensor, download: Download },
}

impl Sampler {
    pub fn start(
        &self,
        logits: &Tensor,
        picks: &[Pick],
        earlier: Option<&Tensor>,
        options: TensorOptions,
    ) -> Result<Picking> {
        let results = match self {
            Self::Host => return pick_on_host(logits, picks).map(Picking::Done),
            Self::Libtorch => libtorch::pick(logits, picks, options)?,
            Self::Kernel(kernel) => kernel.pick(logits, picks, earlier)?,
        };
        Ok(Picking::OnDevice { download: Download::start(&results, Kind::Int)?, results })
    }
}

fn pick_on_host(logits: &Tensor, picks: &[Pick]) -> Result<Vec<Picked>> {
    let logits = logits.f_to_kind(Kind::Float)?.f_contiguous()?;
    Ok(pick_rows(transfer::floats(&logits)?, picks))
}

pub fn pick_rows(logits: &[f32], picks: &[Pick]) -> Vec<Picked> {
    let width = logits.len() / picks.len().max(1);
    let picked = Vec::from_iter(picks.iter().map(|_| OnceLock::new()));
    berth_kernels::spread(picks.len(), &|rows| {
        for row in rows {
            picked[row].get_or_init(|| host::pick(&logits[row * width..][..width], &picks[row]));
        }
    });
    picked.into_iter().filter_map(OnceLock::into_inner).collect()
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

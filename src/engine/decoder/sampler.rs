//! Turns a step's logits into tokens, on the device that has them.

use std::{borrow::Cow, sync::OnceLock};

use berth_core::sampling::{Choice, Pick, Picked};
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
    OnDevice {
        results: Tensor,
        download: Download,
        /// The logits of the picks that only the host can make. Nothing awaits those.
        for_host: Option<Download>,
    },
}

impl Sampler {
    pub fn start(
        &self,
        logits: &Tensor,
        picks: &[Pick],
        earlier: Option<&Tensor>,
        options: TensorOptions,
    ) -> Result<Picking> {
        let kernel = match self {
            Self::Host => return pick_on_host(logits, picks).map(Picking::Done),
            Self::Libtorch => None,
            Self::Kernel(kernel) => Some(kernel),
        };
        let mut picks = Cow::Borrowed(picks);
        let mut for_host = None;
        if let rows @ [_, ..] = &rows_for_host(&picks)[..] {
            let own = logits.f_index_select(0, &options.indices(rows.iter().copied())?)?;
            for_host = Some(Download::start(&own, Kind::Float)?);
            rows.iter().for_each(|&row| picks.to_mut()[row].choice = Choice::Given(0));
        }
        let results = match kernel {
            Some(kernel) => kernel.pick(logits, &picks, earlier)?,
            None => libtorch::pick(logits, &picks, options)?,
        };
        Ok(Picking::OnDevice { download: Download::start(&results, Kind::Int)?, results, for_host })
    }
}

fn rows_for_host(picks: &[Pick]) -> Vec<usize> {
    (0..picks.len()).filter(|&row| picks[row].needs_host()).collect()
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
        let (download, for_host) = match self {
            Self::Done(picked) => return Ok(picked),
            Self::OnDevice { download, for_host, .. } => (download, for_host),
        };
        let mut all = results::read(&download.finish()?, picks)?;
        if let Some(logits) = for_host {
            let rows = rows_for_host(picks);
            let own = Vec::from_iter(rows.iter().map(|&row| picks[row].clone()));
            for (row, picked) in rows.into_iter().zip(pick_on_host(&logits.finish()?, &own)?) {
                all[row] = picked;
            }
        }
        Ok(all)
    }
}

//! What a device makes of a step's picks. Each has a row of 32-bit pairs, a token and the bits of its
//! log-probability: first the one that was picked, then the likeliest. A token of -1 is none.

use berth_core::sampling::{Pick, Picked};
use tch::Tensor;

use crate::options::Result;

pub fn width(picks: &[Pick]) -> usize {
    2 * (1 + picks.iter().filter_map(|pick| pick.logprobs).max().unwrap_or(0))
}

pub fn read(results: &Tensor, picks: &[Pick]) -> Result<Vec<Picked>> {
    let words = Vec::<i32>::try_from(results.f_flatten(0, 1)?)?;
    let scored =
        |&[id, bits]: &[i32; 2]| Some((u32::try_from(id).ok()?, f32::from_bits(bits as u32)));
    let picked = words.chunks_exact(width(picks)).zip(picks).map(|(row, pick)| {
        let (pairs, _) = row.as_chunks();
        let (id, logprob) = scored(&pairs[0]).unzip();
        let likeliest = &pairs[1..=pick.logprobs.filter(|_| id.is_some()).unwrap_or(0)];
        Picked {
            id,
            logprob: pick.logprobs.and(logprob),
            likeliest: likeliest.iter().filter_map(scored).collect(),
            candidates: Vec::new(),
        }
    });
    Ok(picked.collect())
}

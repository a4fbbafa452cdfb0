//! Sampling on the device, with each sequence's own settings and draw.

use berth_core::sampling::{Choice, Pick, Sampling};
use bytemuck::NoUninit;
use tch::{Kind, Tensor};

use crate::{
    cuda::toolkit::{Address, Kernel, Operation, Source, Toolkit, address, optional_address},
    options::{Result, TensorOptions},
    packet::Packet,
    sampling::{check, results},
};

#[repr(C)]
struct Arguments {
    logits: Address,
    scores: Address,
    plan: Address,
    picks: Address,
    earlier: Address,
    results: Address,
    width: i32,
    earlier_stride: i32,
    results_stride: i32,
}

/// Mirrors `Pick` in `sampling.cu`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct RawPick {
    given: i32,
    logprobs: i32,
    scores: i32,
    awaited: i32,
    adjustments: i32,
    adjustment_count: i32,
    banned: i32,
    banned_words: i32,
    penalties: [f32; 3],
    temperature: f32,
    top_k: i32,
    top_p: f32,
    min_p: f32,
    draw: u32,
}

// SAFETY: it is words with no padding.
unsafe impl NoUninit for RawPick {}

fn or_minus_one(number: Option<usize>) -> i32 {
    number.map_or(-1, |number| number as i32)
}

impl RawPick {
    fn of_sampling(sampling: &Sampling, scores: Option<usize>, packet: &mut Packet) -> Self {
        let Sampling { adjustments, banned, penalties, .. } = sampling;
        let raw = adjustments
            .iter()
            .map(|each| [each.id, each.bias.to_bits(), each.count.unwrap_or(u32::MAX)]);
        Self {
            given: -1,
            logprobs: -1,
            scores: or_minus_one(scores),
            awaited: or_minus_one(sampling.awaited),
            adjustments: packet.push(&Vec::from_iter(raw)).start as i32,
            adjustment_count: adjustments.len() as i32,
            banned: packet.push(banned).start as i32,
            banned_words: banned.len() as i32,
            penalties: [penalties.repetition, penalties.presence, penalties.frequency],
            temperature: sampling.temperature.unwrap_or(0.0),
            top_k: i32::try_from(sampling.top_k).unwrap_or(0),
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            draw: (sampling.draw * 2_f64.powi(32)) as u32,
        }
    }
}

pub struct Sample {
    /// An adapter may have resized the head, so a row can have any width.
    aligned: Kernel<Arguments>,
    unaligned: Kernel<Arguments>,
    vocabulary: usize,
    options: TensorOptions,
}

impl Sample {
    /// `earlier` has the results of the step before, if a pick awaits one of them.
    pub fn pick(
        &self,
        logits: &Tensor,
        picks: &[Pick],
        earlier: Option<&Tensor>,
    ) -> Result<Tensor> {
        let logits = logits.f_to_kind(self.options.kind)?.f_contiguous()?;
        let (rows, width) = logits.size2()?;
        let (earlier_rows, earlier_stride) = earlier.map_or(Ok((0, 0)), Tensor::size2)?;
        let mut packet = Packet::default();
        let mut scored = 0..;
        let raw = Vec::from_iter(picks.iter().map(|pick| {
            let raw = match &pick.choice {
                &Choice::Given(id) => {
                    RawPick { given: id as i32, awaited: -1, ..RawPick::default() }
                }
                Choice::Sampled(sampling) => {
                    let scores = if sampling.is_plain() { None } else { scored.next() };
                    RawPick::of_sampling(sampling, scores, &mut packet)
                }
            };
            RawPick { logprobs: or_minus_one(pick.logprobs), ..raw }
        }));
        assert!(
            raw.len() as i64 == rows
                && raw.iter().all(|pick| i64::from(pick.awaited) < earlier_rows)
        );
        let first_pick = packet.push(&raw).start;
        let words = packet.send(self.options)?;

        let device = self.options.device;
        let scores = Tensor::f_empty([scored.start as i64, width], (Kind::Float, device))?;
        let stride = results::width(picks);
        let results = Tensor::f_empty([rows, stride as i64], (Kind::Int, device))?;
        let arguments = Arguments {
            logits: address(&logits),
            scores: address(&scores),
            plan: address(&words),
            picks: address(&words) + 4 * first_pick,
            earlier: optional_address(earlier),
            results: address(&results),
            width: width as i32,
            earlier_stride: earlier_stride as i32,
            results_stride: stride as i32,
        };
        let is_aligned = (width as usize).is_multiple_of(self.aligned.vector);
        let kernel = if is_aligned { &self.aligned } else { &self.unaligned };
        // SAFETY: each was made to fit the picks. What is freed here is reused only by later work.
        unsafe { kernel.launch([picks.len(), 1, 1], &arguments) }?;
        Ok(results)
    }
}

impl Operation for Sample {
    /// The vocabulary.
    type Shape = usize;

    const NAME: &str = "sampling";

    fn compile(toolkit: &Toolkit, vocabulary: usize) -> Result<Self> {
        let threads = (vocabulary / 8).next_power_of_two().clamp(64, 1024);
        let compile = |vector| {
            let files = &[include_str!("sampling.cu")];
            toolkit.compile(Source { name: c"sample", files, threads, vector, constants: &[] })
        };
        let options = toolkit.options;
        Ok(Self {
            aligned: compile(toolkit.vector([]))?,
            unaligned: compile(1)?,
            vocabulary,
            options,
        })
    }

    fn error(&self, options: TensorOptions) -> Result<f64> {
        let sample = |logits: &Tensor, picks: &[Pick], earlier: Option<&Tensor>| {
            self.pick(logits, picks, earlier)
        };
        let aligned = self.vocabulary.next_multiple_of(self.aligned.vector);
        Ok(check::error(sample, aligned, true, options)?.max(check::error(
            sample,
            aligned + 1,
            true,
            options,
        )?))
    }
}

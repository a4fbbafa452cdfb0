//! What every block of a pass needs to know of its rows.

use berth_checkpoint::Rope;
use berth_kernels::{BLOCK_TOKENS, Span};

use super::model::{Model, Runs};
use crate::rotation::Position;

const _: () = assert!(BLOCK_TOKENS == berth_core::plan::BLOCK_TOKENS);

/// One sequence's new tokens.
pub struct Piece<'a> {
    pub adapter: u64,
    /// How many of its tokens the cache holds already.
    pub start: usize,
    pub count: usize,
    pub blocks: &'a [usize],
}

pub struct Batch<'a> {
    pub runs: Runs<'a>,
    pub spans: Vec<Span<'a>>,
    /// Where the cache keeps each row's keys and values.
    pub slots: Vec<usize>,
    /// For each rope, and then each row: cosines, and then sines.
    waves: Vec<Vec<f32>>,
}

impl<'a> Batch<'a> {
    pub fn new(model: &'a Model, pieces: &[Piece<'a>], positions: &[Position]) -> Self {
        let mut spans = Vec::new();
        let mut slots = Vec::with_capacity(positions.len());
        for &Piece { start, count, blocks, .. } in pieces {
            let rows = slots.len()..slots.len() + count;
            spans.extend(Span { rows, start, length: start + count, blocks }.split());
            let slot = |at: usize| blocks[at / BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS;
            slots.extend((start..start + count).map(slot));
        }
        let sequences = Vec::from_iter(pieces.iter().map(|piece| (piece.adapter, piece.count)));
        let waves = model.spec.ropes.iter().map(|rope| waves(rope, positions)).collect();
        Self { runs: model.runs(&sequences), spans, slots, waves }
    }

    pub fn waves(&self, rope: usize, row: usize) -> &[f32] {
        let width = self.waves[rope].len() / self.slots.len();
        &self.waves[rope][row * width..][..width]
    }
}

fn waves(rope: &Rope, positions: &[Position]) -> Vec<f32> {
    let mut waves = Vec::new();
    for position in positions {
        let frequencies = rope.frequencies(position.length);
        for wave in [f32::cos, f32::sin] {
            let at = |frequency: &f32| rope.amplitude * wave(position.index as f32 * frequency);
            waves.extend(frequencies.iter().map(at));
        }
    }
    waves
}

//! What every block of a pass needs to know of its rows.

use berth_checkpoint::Rope;
use berth_core::cache::Table;
use berth_kernels::{BLOCK_TOKENS, Recurrence, Span};

use super::model::{Model, Runs};
use crate::rotation::Position;

const _: () = assert!(BLOCK_TOKENS == berth_core::cache::BLOCK_TOKENS);

/// One sequence's new tokens.
pub struct Piece<'a> {
    pub adapter: u64,
    /// How many of its tokens the cache holds already.
    pub start: usize,
    pub count: usize,
    /// By group of layers.
    pub tables: &'a [Table],
}

/// How one group of layers reaches the cache.
#[derive(Default)]
pub struct Access<'a> {
    pub spans: Vec<Span<'a>>,
    /// Where it keeps each row's keys and values.
    pub slots: Vec<usize>,
}

pub struct Batch<'a> {
    pub runs: Runs<'a>,
    pub groups: Vec<Access<'a>>,
    pub recurrences: Vec<Recurrence<'a>>,
    pub positions: &'a [Position],
    /// For each rope, and then each row: cosines, and then sines.
    waves: Vec<Vec<f32>>,
}

impl<'a> Access<'a> {
    fn new(pieces: &[Piece<'a>], group: usize) -> Self {
        let mut access = Self::default();
        for &Piece { start, count, tables, .. } in pieces {
            let table @ &Table { first: first_block, ref blocks } = &tables[group];
            let rows = access.slots.len()..access.slots.len() + count;
            let length = start + count;
            access.spans.extend(Span { rows, start, length, first_block, blocks }.split());
            access.slots.extend((start..length).map(|position| table.slot(position)));
        }
        access
    }
}

impl<'a> Batch<'a> {
    pub fn new(
        model: &'a Model,
        pieces: &[Piece<'a>],
        recurrences: Vec<Recurrence<'a>>,
        positions: &'a [Position],
    ) -> Self {
        let count = pieces.first().map_or(0, |piece| piece.tables.len());
        let groups = (0..count).map(|group| Access::new(pieces, group)).collect();
        let sequences = Vec::from_iter(pieces.iter().map(|piece| (piece.adapter, piece.count)));
        let waves = model.spec.ropes.iter().map(|rope| waves(rope, positions)).collect();
        Self { runs: model.runs(&sequences), groups, recurrences, positions, waves }
    }

    pub fn waves(&self, rope: usize, row: usize) -> &[f32] {
        let width = self.waves[rope].len() / self.runs.rows();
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

//! What every block of a pass needs to know of its rows.

use berth_checkpoint::{Rope, spec::Stack};
use berth_core::{cache::Table, media::PromptImage, plan::CachedSource};
use berth_kernels::{BLOCK_TOKENS, Recurrence, Span};

use super::{model::Model, runs::Runs};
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
    pub source: Option<&'a CachedSource>,
    /// Those whose tokens all see one another.
    pub images: Vec<&'a PromptImage>,
}

/// How one group of layers reaches the cache.
#[derive(Default)]
pub struct Access<'a> {
    pub spans: Vec<Span<'a>>,
    /// Where it keeps each row's keys and values.
    pub slots: Vec<usize>,
}

pub struct Batch<'a> {
    pub stack: &'a Stack,
    pub runs: Runs<'a>,
    pub groups: Vec<Access<'a>>,
    /// For cross-attention, which stores nothing.
    pub sources: Access<'a>,
    pub recurrences: Vec<Recurrence<'a>>,
    pub positions: &'a [Position],
    /// For each rope, and then each row: cosines, and then sines.
    waves: Vec<Vec<f32>>,
}

impl<'a> Access<'a> {
    fn new(pieces: &[Piece<'a>], group: usize) -> Self {
        let mut access = Self::default();
        for &Piece { start, count, tables, ref images, .. } in pieces {
            let table @ &Table { first: first_block, ref blocks } = &tables[group];
            let ends = images
                .iter()
                .flat_map(|image| [(image.tokens.start, false), (image.tokens.end, true)]);
            let mut start = start;
            for (length, sees_ahead) in ends.chain([(start + count, false)]) {
                let rows = access.slots.len()..access.slots.len() + length.saturating_sub(start);
                access
                    .spans
                    .extend(Span { rows, start, length, first_block, blocks, sees_ahead }.split());
                access.slots.extend((start..length).map(|position| table.slot(position)));
                start = start.max(length);
            }
        }
        access
    }

    /// The beams of a sequence read its source together.
    fn of_sources(pieces: &[Piece<'a>]) -> Self {
        let mut access = Self::default();
        let mut end = 0;
        let blocks_of = |piece: &Piece<'a>| piece.source.map(|cached| &cached.table.blocks);
        for run in pieces.chunk_by(|a, b| blocks_of(a) == blocks_of(b)) {
            let rows = end..end + run.iter().map(|piece| piece.count).sum::<usize>();
            end = rows.end;
            if let Some(CachedSource { source, table: Table { blocks, .. }, .. }) = run[0].source {
                let span = Span {
                    rows,
                    start: 0,
                    length: source.length,
                    first_block: 0,
                    blocks,
                    sees_ahead: true,
                };
                access.spans.extend(span.split());
            }
        }
        access
    }
}

impl<'a> Batch<'a> {
    pub fn new(
        model: &'a Model,
        stack: &'a Stack,
        pieces: &[Piece<'a>],
        recurrences: Vec<Recurrence<'a>>,
        positions: &'a [Position],
    ) -> Self {
        let count = pieces.first().map_or(0, |piece| piece.tables.len());
        let groups = (0..count).map(|group| Access::new(pieces, group)).collect();
        let sequences = Vec::from_iter(pieces.iter().map(|piece| (piece.adapter, piece.count)));
        let waves = stack.ropes.iter().map(|rope| waves(rope, positions)).collect();
        let sources = Access::of_sources(pieces);
        Self { stack, runs: model.runs(&sequences), groups, sources, recurrences, positions, waves }
    }

    pub fn waves(&self, rope: usize, row: usize) -> &[f32] {
        let width = self.waves[rope].len() / self.runs.rows();
        &self.waves[rope][row * width..][..width]
    }
}

fn waves(rope: &Rope, positions: &[Position]) -> Vec<f32> {
    let mut waves = Vec::new();
    for position in positions {
        for wave in [f32::cos, f32::sin] {
            waves.extend(position.angles(rope).map(|angle| rope.amplitude * wave(angle)));
        }
    }
    waves
}

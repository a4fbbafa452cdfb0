//! A step as the kernels read it: rows, pieces of attention, and tiles of adapters.

use std::ops::Range;

use berth_checkpoint::Rope;
use berth_core::plan::Chunk;
use bytemuck::NoUninit;
use tch::Tensor;

use super::toolkit::{Address, address};
use crate::{
    options::{Result, TensorOptions},
    packet::Packet,
    rotation::Position,
};

/// Beside one for each row, so that a few long rows can fill a GPU.
pub const SPARE_PIECES: usize = 64;
/// A piece is not made shorter than this.
const LEAST_KEYS: usize = 32;
pub const TILE_ROWS: usize = 4;

/// `Row` and `Piece` mirror those of `plan.cuh`, and `Tile` that of `lora.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Row {
    position: i32,
    slot: i32,
    frequencies: i32,
    first_piece: i32,
    pieces: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Piece {
    row: i32,
    position: i32,
    blocks: i32,
    index: i32,
    count: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Tile {
    changes: Address,
    first_row: i32,
    rows: i32,
}

// SAFETY: it is integers with no padding.
unsafe impl NoUninit for Row {}
// SAFETY: it is integers with no padding.
unsafe impl NoUninit for Piece {}
// SAFETY: it is integers with no padding.
unsafe impl NoUninit for Tile {}

/// The rows of each adapter, with where its changes are.
pub type Adapted = Vec<(Range<usize>, Address)>;

/// What a pass computes.
pub struct Batch<'a> {
    pub positions: &'a [Position],
    pub ropes: &'a [Rope],
    /// Empty where there is no cache.
    pub chunks: &'a [Chunk],
    pub adapted: Adapted,
}

/// How many of each a step has room for, which decides its grids and its offsets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    pub pieces: usize,
    pub tiles: usize,
    /// Each group of layers has its own rows and pieces, since those name its blocks.
    pub groups: usize,
}

/// A step on the device.
pub struct Layout {
    pub extent: Extent,
    pub words: Tensor,
}

impl Extent {
    /// Enough for any step of up to this many chunks of one token.
    pub fn of_bucket(rows: usize, groups: usize, has_adapters: bool) -> Self {
        Self {
            rows,
            pieces: rows + SPARE_PIECES,
            tiles: if has_adapters { rows } else { 0 },
            groups,
        }
    }

    /// In bytes. The tiles come first.
    fn rows_at(self, group: usize) -> usize {
        let of_group = self.rows * size_of::<Row>() + self.pieces * size_of::<Piece>();
        self.tiles * size_of::<Tile>() + group * of_group
    }

    fn pieces_at(self, group: usize) -> usize {
        self.rows_at(group) + self.rows * size_of::<Row>()
    }

    fn words(self) -> usize {
        self.rows_at(self.groups) / 4
    }

    /// The most words that a step takes, if no sequence has more blocks than this.
    pub fn most_words(self, blocks: usize, ropes: &[Rope]) -> usize {
        let frequencies: usize = ropes.iter().map(|rope| rope.frequencies(0).len()).sum();
        self.words() + self.rows * (blocks + frequencies)
    }
}

impl Layout {
    pub fn start(&self) -> Address {
        address(&self.words)
    }

    pub fn tiles(&self) -> Address {
        self.start()
    }

    pub fn rows(&self, group: usize) -> Address {
        self.start() + self.extent.rows_at(group)
    }

    pub fn pieces(&self, group: usize) -> Address {
        self.start() + self.extent.pieces_at(group)
    }
}

impl Batch<'_> {
    /// Those that the paged kernel attends for. They come first.
    pub fn single_tokens(&self) -> &[Chunk] {
        &self.chunks[..self.chunks.partition_point(|chunk| chunk.tokens.len() == 1)]
    }

    pub fn extent(&self) -> Extent {
        Extent {
            rows: self.positions.len(),
            pieces: self.piece_counts().sum(),
            tiles: self.adapted.iter().map(|(rows, _)| rows.len().div_ceil(TILE_ROWS)).sum(),
            groups: self.chunks.first().map_or(1, |chunk| chunk.tables.len()),
        }
    }

    /// No piece is longer than an equal share of the spare ones would be.
    fn piece_counts(&self) -> impl Iterator<Item = usize> {
        let keys: usize = self.single_tokens().iter().map(Chunk::end).sum();
        let longest = keys.div_ceil(SPARE_PIECES).max(LEAST_KEYS);
        self.single_tokens().iter().map(move |chunk| chunk.end().div_ceil(longest))
    }

    pub fn send(&self, options: TensorOptions) -> Result<Layout> {
        let extent = self.extent();
        Ok(Layout { extent, words: self.write(extent).send(options)? })
    }

    /// Starts a packet. What the extent has room for beyond this batch is padding.
    pub fn write(&self, extent: Extent) -> Packet {
        let end = extent.words();
        let mut packet = Packet::zeros(end);

        let padding =
            Row { position: 0, slot: -1, frequencies: end as i32, first_piece: 0, pieces: 0 };
        let mut rows = vec![padding; extent.rows];
        self.write_positions(&mut rows, &mut packet);
        for group in 0..extent.groups {
            let pieces = self.write_blocks(group, &mut rows, &mut packet);
            assert!(pieces.len() <= extent.pieces, "a step exceeds {extent:?}");
            packet.write(extent.rows_at(group) / 4, &rows);
            packet.write(extent.pieces_at(group) / 4, &pieces);
        }

        let mut tiles = Vec::new();
        for &(ref rows, changes) in &self.adapted {
            tiles.extend(rows.clone().step_by(TILE_ROWS).map(|first| Tile {
                changes,
                first_row: first as i32,
                rows: (rows.end - first).min(TILE_ROWS) as i32,
            }));
        }

        assert!(tiles.len() <= extent.tiles, "a step exceeds {extent:?}");
        packet.write(0, &tiles);
        packet
    }

    fn write_blocks(&self, group: usize, rows: &mut [Row], packet: &mut Packet) -> Vec<Piece> {
        let slots = self.chunks.iter().flat_map(|chunk| chunk.slots(group));
        for (row, slot) in rows.iter_mut().zip(slots) {
            row.slot = slot as i32;
        }
        let mut pieces = Vec::new();
        for (row, (chunk, count)) in
            self.single_tokens().iter().zip(self.piece_counts()).enumerate()
        {
            let table = &chunk.tables[group];
            let written = packet.push_indices(table.blocks.iter().copied());
            // Where the sequence's first block would be. Those that have left are not read.
            let blocks = written.start as i32 - table.first as i32;
            let count = count as i32;
            rows[row].first_piece = pieces.len() as i32;
            rows[row].pieces = count;
            let position = chunk.start as i32;
            pieces.extend((0..count).map(|index| Piece {
                row: row as i32,
                position,
                blocks,
                index,
                count,
            }));
        }
        pieces
    }

    /// Neighbours with the same frequencies share them, which is nearly always all rows.
    fn write_positions(&self, rows: &mut [Row], packet: &mut Packet) {
        let mut written = None;
        let mut offset = 0;
        for (row, &Position { index, length, .. }) in rows.iter_mut().zip(self.positions) {
            let stretch = self.ropes.iter().any(|rope| rope.is_stretched(length)).then_some(length);
            if written.replace(stretch) != Some(stretch) {
                offset = packet.len();
                self.ropes.iter().for_each(|rope| _ = packet.push(&rope.frequencies(length)));
            }
            row.position = index as i32;
            row.frequencies = offset as i32;
        }
    }
}

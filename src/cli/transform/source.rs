//! A file as pieces of records, whatever its format.

use berth_codec::{parquet::Ids, records::Records};
use berth_core::error::Result;
use serde::{Deserialize, Serialize};

/// A piece ends at the first whole batch past this size.
pub const USUAL_BYTES: usize = 1 << 20;
pub const MOST_BYTES: usize = 4 << 20;

/// Where a record starts.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Bytes of UTF-8 text, or rows of Parquet.
    pub position: u64,
    pub lines: usize,
}

#[derive(Clone, Copy)]
pub struct PieceSize {
    pub records: usize,
    /// With whole batches, each record has the same neighbours however its file is cut.
    pub batch: usize,
}

pub struct Piece {
    pub records: Records,
    pub end: Cursor,
}

pub trait Source {
    /// `None` at the end.
    fn read(&mut self, size: PieceSize) -> Result<Option<Piece>>;

    /// About how much of its unit's bytes it has gone through.
    fn bytes_read(&self) -> u64;

    /// For an output in Parquet.
    fn ids(&self) -> Ids;
}

impl PieceSize {
    pub fn exactly(records: usize) -> Self {
        Self { records, batch: usize::MAX }
    }

    pub fn is_reached(self, records: usize, bytes: usize) -> bool {
        records >= self.records
            || (bytes >= USUAL_BYTES && records.is_multiple_of(self.batch))
            || bytes >= MOST_BYTES
    }
}

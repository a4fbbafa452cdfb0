//! Cuts a Parquet file into pieces.

use std::{ops::Range, sync::Arc};

use berth_codec::parquet::{Ids, Ranges, Reader};
use berth_core::{error::Result, records::RecordFormat};
use berth_store::Input;

use super::{
    job::Job,
    plan::Unit,
    source::{Cursor, MOST_BYTES, Piece, PieceSize, Source, USUAL_BYTES},
};

pub struct ParquetSource {
    reader: Reader,
    /// Those of its unit.
    rows: Range<usize>,
    row_size: usize,
    unit_size: u64,
}

impl ParquetSource {
    /// At `cursor`, or else at its unit's first row.
    pub fn open(
        job: &Job,
        unit: &Unit,
        input: &Arc<Input>,
        cursor: Option<Cursor>,
        output_format: RecordFormat,
    ) -> Result<Self> {
        let own = input.clone();
        let ranges = Ranges { size: input.size, read: Arc::new(move |range| own.read(range)) };
        let specs = job.model.tensor_info().unwrap_or_default().inputs;
        let names = Vec::from_iter(specs.into_iter().map(|spec| spec.name));
        let reads_ids = output_format != RecordFormat::Parquet;
        let mut reader = Reader::open(ranges, job.expected(unit.format), &names, reads_ids)?;

        job.check_order(&reader.layout.input_names)?;

        // A share of the bytes stands for the same share of the rows.
        let count = reader.rows();
        let row_at =
            |byte: u64| (count as u128 * u128::from(byte) / u128::from(input.size + 1)) as usize;
        let rows = unit.part.as_ref().map_or(0..count, |part| row_at(part.start)..row_at(part.end));
        let position = cursor.map_or(rows.start, |cursor| cursor.position as usize);
        reader.seek(position)?;
        let row_size = reader.row_size().max(1);
        Ok(Self { reader, rows, row_size, unit_size: unit.size() })
    }
}

impl Source for ParquetSource {
    fn read(&mut self, size: PieceSize) -> Result<Option<Piece>> {
        let usual = USUAL_BYTES.div_ceil(self.row_size).checked_next_multiple_of(size.batch);
        let count =
            size.records.min(usual.unwrap_or(usize::MAX)).min(MOST_BYTES.div_ceil(self.row_size));
        let count = count.min(self.rows.end - self.reader.position());
        if count == 0 {
            return Ok(None);
        }
        let records = self.reader.read(count)?;
        Ok(Some(Piece {
            records,
            end: Cursor { position: self.reader.position() as u64, lines: 0 },
        }))
    }

    fn bytes_read(&self) -> u64 {
        let share =
            (self.reader.position() - self.rows.start) as f64 / self.rows.len().max(1) as f64;
        (self.unit_size as f64 * share) as u64
    }

    fn ids(&self) -> Ids {
        self.reader.ids(self.rows.start)
    }
}

//! Some rows of one leaf column, as Parquet holds them: values, and levels that place them.

use std::sync::Arc;

use parquet::{
    basic::Type as Physical,
    column::{reader::ColumnReader, writer::ColumnWriter},
    data_type::{ByteArray, FixedLenByteArray, Int96},
    errors::{ParquetError, Result},
    file::reader::FileReader,
    schema::types::ColumnDescPtr,
};

use super::file::File;

pub enum Values {
    Bool(Vec<bool>),
    Int32(Vec<i32>),
    Int64(Vec<i64>),
    Int96(Vec<Int96>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Bytes(Vec<ByteArray>),
    Fixed(Vec<FixedLenByteArray>),
}

pub struct Column {
    /// Without the nulls.
    pub values: Values,
    /// For each value or null, how many of the optional fields above it are there.
    pub definitions: Vec<i16>,
    /// For each, the depth of the list that it continues, or 0 if it starts a row.
    pub repetitions: Vec<i16>,
}

/// Reads one leaf column, across row groups.
pub struct Leaf {
    file: Arc<File>,
    index: usize,
    pub description: ColumnDescPtr,
    next_group: usize,
    /// To be passed over before the next read.
    skipped: usize,
    /// With the rows that it has left.
    current: Option<(ColumnReader, usize)>,
}

fn other_type() -> ParquetError {
    ParquetError::General("a column changes its type".into())
}

impl Column {
    pub fn new(physical: Physical) -> Self {
        let values = match physical {
            Physical::BOOLEAN => Values::Bool(Vec::new()),
            Physical::INT32 => Values::Int32(Vec::new()),
            Physical::INT64 => Values::Int64(Vec::new()),
            Physical::INT96 => Values::Int96(Vec::new()),
            Physical::FLOAT => Values::Float(Vec::new()),
            Physical::DOUBLE => Values::Double(Vec::new()),
            Physical::BYTE_ARRAY => Values::Bytes(Vec::new()),
            Physical::FIXED_LEN_BYTE_ARRAY => Values::Fixed(Vec::new()),
        };
        Self { values, definitions: Vec::new(), repetitions: Vec::new() }
    }

    pub fn write(&self, writer: &mut ColumnWriter<'_>) -> Result<()> {
        let definitions = Some(&self.definitions[..]).filter(|levels| !levels.is_empty());
        let repetitions = Some(&self.repetitions[..]).filter(|levels| !levels.is_empty());
        macro_rules! write {
            ($writer:ident, $values:ident) => {
                $writer.write_batch($values, definitions, repetitions).map(drop)
            };
        }
        match (writer, &self.values) {
            (ColumnWriter::BoolColumnWriter(typed), Values::Bool(all)) => write!(typed, all),
            (ColumnWriter::Int32ColumnWriter(typed), Values::Int32(all)) => write!(typed, all),
            (ColumnWriter::Int64ColumnWriter(typed), Values::Int64(all)) => write!(typed, all),
            (ColumnWriter::Int96ColumnWriter(typed), Values::Int96(all)) => write!(typed, all),
            (ColumnWriter::FloatColumnWriter(typed), Values::Float(all)) => write!(typed, all),
            (ColumnWriter::DoubleColumnWriter(typed), Values::Double(all)) => write!(typed, all),
            (ColumnWriter::ByteArrayColumnWriter(typed), Values::Bytes(all)) => write!(typed, all),
            (ColumnWriter::FixedLenByteArrayColumnWriter(typed), Values::Fixed(all)) => {
                write!(typed, all)
            }
            _ => Err(other_type()),
        }
    }

    /// Adds `rows` rows, which come after `skipped` others.
    fn read(&mut self, reader: &mut ColumnReader, skipped: usize, rows: usize) -> Result<()> {
        let definitions = Some(&mut self.definitions);
        let repetitions = Some(&mut self.repetitions);
        macro_rules! read {
            ($reader:ident, $values:ident) => {{
                $reader.skip_records(skipped)?;
                $reader.read_records(rows, definitions, repetitions, $values)?
            }};
        }
        let (read, ..) = match (reader, &mut self.values) {
            (ColumnReader::BoolColumnReader(typed), Values::Bool(all)) => read!(typed, all),
            (ColumnReader::Int32ColumnReader(typed), Values::Int32(all)) => read!(typed, all),
            (ColumnReader::Int64ColumnReader(typed), Values::Int64(all)) => read!(typed, all),
            (ColumnReader::Int96ColumnReader(typed), Values::Int96(all)) => read!(typed, all),
            (ColumnReader::FloatColumnReader(typed), Values::Float(all)) => read!(typed, all),
            (ColumnReader::DoubleColumnReader(typed), Values::Double(all)) => read!(typed, all),
            (ColumnReader::ByteArrayColumnReader(typed), Values::Bytes(all)) => read!(typed, all),
            (ColumnReader::FixedLenByteArrayColumnReader(typed), Values::Fixed(all)) => {
                read!(typed, all)
            }
            _ => return Err(other_type()),
        };
        if read == rows { Ok(()) } else { Err(ParquetError::EOF("a column lacks rows".into())) }
    }
}

impl Leaf {
    /// The column at `index`, from row `first` on.
    pub fn new(file: Arc<File>, index: usize, first: usize) -> Self {
        let description = file.metadata().file_metadata().schema_descr().column(index);
        let (next_group, skipped) = group_of(&file, first);
        Self { file, index, description, next_group, skipped, current: None }
    }

    pub fn read(&mut self, mut rows: usize) -> Result<Column> {
        let mut column = Column::new(self.description.physical_type());
        while rows > 0 {
            let Some((reader, left @ 1..)) = &mut self.current else {
                let group = self.file.get_row_group(self.next_group)?;
                let left = group.metadata().num_rows() as usize - self.skipped;
                self.current = Some((group.get_column_reader(self.index)?, left));
                self.next_group += 1;
                continue;
            };
            let count = rows.min(*left);
            column.read(reader, std::mem::take(&mut self.skipped), count)?;
            *left -= count;
            rows -= count;
        }
        Ok(column)
    }
}

/// The row group that holds a row, and how many of its rows come before that.
pub fn group_of(file: &File, mut row: usize) -> (usize, usize) {
    let groups = file.metadata().row_groups();
    for (index, group) in groups.iter().enumerate() {
        match row.checked_sub(group.num_rows() as usize) {
            Some(later) => row = later,
            None => return (index, row),
        }
    }
    (groups.len(), 0)
}

/// The repetition levels of one row of nested lists, none of which is empty.
pub fn repetitions_of(shape: &[usize]) -> Vec<i16> {
    let mut levels = vec![0];
    for (axis, &length) in shape.iter().enumerate().rev() {
        levels[0] = axis as i16 + 1;
        levels = levels.repeat(length);
    }
    levels[0] = 0;
    levels
}

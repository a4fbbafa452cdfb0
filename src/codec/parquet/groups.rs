//! Encodes row groups on threads of their own, and writes them in order.

use std::{collections::VecDeque, io::Write, thread::JoinHandle};

use bytes::Bytes;
use parquet::{
    basic::Compression,
    column::writer::{ColumnCloseResult, get_column_writer},
    errors::{ParquetError, Result},
    file::{
        properties::{EnabledStatistics, WriterProperties, WriterPropertiesPtr},
        writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite},
    },
    schema::types::{ColumnDescPtr, SchemaDescriptor, TypePtr},
};

use super::column::Column;

/// More would outrun a disk.
const AT_ONCE: usize = 2;

type Encoded = (Bytes, ColumnCloseResult);

pub struct Groups<W: Write> {
    file: SerializedFileWriter<W>,
    encoding: VecDeque<JoinHandle<Result<Vec<Encoded>>>>,
}

fn encode(
    column: &Column,
    leaf: ColumnDescPtr,
    properties: WriterPropertiesPtr,
) -> Result<Encoded> {
    let mut bytes = TrackedWrite::new(Vec::new());
    let mut writer =
        get_column_writer(leaf, properties, Box::new(SerializedPageWriter::new(&mut bytes)));
    column.write(&mut writer)?;
    let closed = writer.close()?;
    Ok((bytes.into_inner()?.into(), closed))
}

impl<W: Write + Send> Groups<W> {
    pub fn new(file: W, schema: TypePtr) -> Result<Self> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_write_batch_size(1 << 14)
            .set_statistics_enabled(EnabledStatistics::Chunk);
        for leaf in SchemaDescriptor::new(schema.clone()).columns() {
            // No reader looks a row up by the least number in its list.
            if leaf.max_rep_level() > 0 {
                let path = leaf.path().clone();
                properties =
                    properties.set_column_statistics_enabled(path, EnabledStatistics::None);
            }
        }
        let file = SerializedFileWriter::new(file, schema, properties.build().into())?;
        Ok(Self { file, encoding: VecDeque::new() })
    }

    /// With a column for each leaf of the schema.
    pub fn add(&mut self, columns: Vec<Column>) -> Result<()> {
        let leaves = self.file.schema_descr().columns().to_vec();
        let properties = self.file.properties().clone();
        self.encoding.push_back(std::thread::spawn(move || {
            let all = columns.iter().zip(leaves);
            all.map(|(column, leaf)| encode(column, leaf, properties.clone())).collect()
        }));
        self.write_all_but(AT_ONCE - 1)
    }

    pub fn close(mut self) -> Result<()> {
        self.write_all_but(0)?;
        self.file.close().map(drop)
    }

    fn write_all_but(&mut self, count: usize) -> Result<()> {
        while self.encoding.len() > count
            && let Some(thread) = self.encoding.pop_front()
        {
            let columns =
                thread.join().map_err(|_| ParquetError::General("encoding panicked".into()))??;
            let mut group = self.file.next_row_group()?;
            columns
                .into_iter()
                .try_for_each(|(bytes, closed)| group.append_column(&bytes, closed))?;
            group.close()?;
        }
        Ok(())
    }
}

//! A Parquet file's rows as records.

use std::sync::Arc;

use berth_core::{
    bad_input, bail,
    error::{Result, quoted},
};
use bytes::Bytes;
use parquet::{
    basic::{ConvertedType, Type as Physical},
    file::{reader::FileReader, serialized_reader::ReadOptionsBuilder},
    record::{Field, reader::RowIter},
    schema::types::{SchemaDescriptor, Type},
};
use serde_json::Value;

use super::{
    column::{Leaf, group_of},
    file::{File, Ranges, reading},
    numbers::{Batch, is_numeric},
    writer::Ids,
};
use crate::{
    choice::{Cells, Choice},
    csv::Expected,
    image,
    records::{Block, Content, Id, Input, Layout, Record, Records, Source, request_of},
};

/// Images are large, and the library reads this many rows ahead.
const ROWS_AHEAD: usize = 64;

pub struct Reader {
    ranges: Ranges,
    file: Arc<File>,
    pub layout: Arc<Layout>,
    names: Vec<String>,
    choice: Choice,
    takes: Cells,
    keeps_names: bool,
    /// The inputs are read as numbers. The flag says that they are the model's own, by name.
    as_numbers: Option<bool>,
    /// Otherwise they are left for [`Self::ids`].
    reads_ids: bool,
    position: usize,
    leaves: Vec<Leaf>,
    /// The columns that are read value by value, in the file's order, and their rows.
    others: Option<(Vec<usize>, RowIter<'static>)>,
}

/// The leaves of a column at the top of the schema.
fn leaves_of(schema: &SchemaDescriptor, column: usize) -> Vec<usize> {
    let all = 0..schema.num_columns();
    all.filter(|&leaf| schema.get_column_root_idx(leaf) == column).collect()
}

/// The names of the columns in which pandas has stored its index.
fn pandas_index(file: &File) -> Vec<Value> {
    let mut notes = file.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let note = notes.find(|note| note.key == "pandas").and_then(|note| note.value.as_deref());
    let note: Value = serde_json::from_str(note.unwrap_or_default()).unwrap_or_default();
    note["index_columns"].as_array().cloned().unwrap_or_default()
}

impl Reader {
    /// `model_inputs` are the names of the model's tensors.
    pub fn open(
        ranges: Ranges,
        expected: Expected<'_>,
        model_inputs: &[String],
        reads_ids: bool,
    ) -> Result<Self> {
        let Expected { settings, takes, keeps_names, .. } = expected;
        let file = Arc::new(reading(|| File::new(ranges.clone()))?);
        let schema = file.metadata().file_metadata().schema_descr();
        let fields = schema.root_schema().get_fields();
        let names = Vec::from_iter(fields.iter().map(|field| field.name().to_owned()));
        let mut choice = Choice::new(settings, &names, names.len())?;
        if settings.input_columns.is_none() {
            let index = pandas_index(&file);
            choice.inputs.retain(|&column| !index.contains(&names[column].as_str().into()));
        }
        choice.check(&names, takes, settings.input_columns.is_some())?;

        let has_numbers = |column: usize| matches!(leaves_of(schema, column)[..], [leaf] if is_numeric(&schema.column(leaf)));
        let has_bytes = |column: usize| {
            let mut leaves = leaves_of(schema, column).into_iter().map(|leaf| schema.column(leaf));
            leaves.any(|leaf| {
                leaf.physical_type() == Physical::BYTE_ARRAY
                    && leaf.converted_type() == ConvertedType::NONE
            })
        };
        let other = choice.inputs.iter().find(|&&column| !has_numbers(column));
        let as_numbers = match (takes, other) {
            (Cells::Numbers, None) => {
                let is_input = |&column: &usize| model_inputs.contains(&names[column]);
                Some(model_inputs.len() > 1 && choice.inputs.iter().all(is_input))
            }
            (Cells::Numbers, Some(&column)) if choice.inputs.len() > 1 || !has_bytes(column) => {
                let error = bad_input!("column {} does not hold numbers", quoted(&names[column]));
                return Err(error.advise("name it in --id-columns, or choose with --input-columns"));
            }
            _ => None,
        };
        let id_names = if reads_ids { choice.id_names.clone() } else { Vec::new() };
        let mut layout = Layout::new(Source::Parquet, id_names, expected);
        if as_numbers == Some(false) {
            layout.input_names = choice.input_names(&names);
        }
        Ok(Self {
            layout: Arc::new(layout),
            ranges,
            names,
            choice,
            takes,
            keeps_names,
            as_numbers,
            reads_ids,
            position: 0,
            leaves: Vec::new(),
            others: None,
            file,
        })
    }

    pub fn rows(&self) -> usize {
        self.file.metadata().row_groups().iter().map(|group| group.num_rows() as usize).sum()
    }

    /// The next row, counted from 0.
    pub fn position(&self) -> usize {
        self.position
    }

    /// About how many bytes a row's inputs take.
    pub fn row_size(&self) -> usize {
        let schema = self.file.metadata().file_metadata().schema_descr();
        let leaves = self.choice.inputs.iter().flat_map(|&column| leaves_of(schema, column));
        let groups = self.file.metadata().row_groups();
        let chunks = leaves.flat_map(|leaf| groups.iter().map(move |group| group.column(leaf)));
        let sizes = chunks.map(|chunk| chunk.uncompressed_size().max(4 * chunk.num_values()));
        sizes.sum::<i64>() as usize / self.rows().max(1)
    }

    /// The id columns from this row on, to be copied as they are.
    pub fn ids(&self, first: usize) -> Ids {
        let schema = self.file.metadata().file_metadata().schema_descr();
        let mut columns = self.choice.ids.clone();
        columns.dedup();
        let leaves = columns.iter().flat_map(|&column| leaves_of(schema, column));
        Ids::Copied(
            columns
                .iter()
                .map(|&column| schema.root_schema().get_fields()[column].clone())
                .collect(),
            leaves.map(|leaf| Leaf::new(self.file.clone(), leaf, first)).collect(),
        )
    }

    /// Call it before the first read.
    pub fn seek(&mut self, row: usize) -> Result<()> {
        let schema = self.file.metadata().file_metadata().schema_descr();
        let mut others = if self.reads_ids { self.choice.ids.clone() } else { Vec::new() };
        if self.as_numbers.is_some() {
            let leaves = self.choice.inputs.iter().flat_map(|&column| leaves_of(schema, column));
            self.leaves = leaves.map(|leaf| Leaf::new(self.file.clone(), leaf, row)).collect();
        } else {
            others.extend(&self.choice.inputs);
        }
        self.position = row;
        others.sort_unstable();
        others.dedup();
        if others.is_empty() {
            return Ok(());
        }
        let root = schema.root_schema();
        let (first_group, skipped) = group_of(&self.file, row);
        let rows = reading(|| {
            let fields = others.iter().map(|&column| root.get_fields()[column].clone()).collect();
            let projection = Type::group_type_builder(root.name()).with_fields(fields).build()?;
            let is_ahead = Box::new(move |_: &_, group| group >= first_group);
            let options = ReadOptionsBuilder::new().with_predicate(is_ahead).build();
            let file = File::new_with_options(self.ranges.clone(), options)?;
            let rows = RowIter::from_file_into(Box::new(file)).project(Some(projection))?;
            let mut rows = rows.with_batch_size(ROWS_AHEAD);
            rows.by_ref().take(skipped).try_for_each(|row| row.map(drop)).map(|()| rows)
        })?;
        self.others = Some((others, rows));
        Ok(())
    }

    /// The next `count` rows, which the file must have.
    pub fn read(&mut self, count: usize) -> Result<Records> {
        let batch = self.as_numbers.map(|are_named| {
            let read = |leaf: &mut Leaf| Ok((leaf.description.clone(), leaf.read(count)?));
            let columns = reading(|| self.leaves.iter_mut().map(read).collect());
            columns.map(|columns| Arc::new(Batch::new(columns, count, are_named)))
        });
        let first_line = self.position + 1;
        self.position += count;
        let block = batch.transpose()?.map(|batch| Block { batch, rows: count, first_line });
        let mut records = Records { block, ..Records::new(Vec::new(), self.layout.clone()) };
        if self.others.is_some() {
            records.unpack();
            let unread = first_line + records.all.len()..first_line + count;
            records.all.extend(unread.map(|line| Record::new(line, Ok(Input::Texts(Vec::new())))));
            records.all.iter_mut().try_for_each(|record| self.fill(record))?;
        }
        Ok(records)
    }

    /// Adds what is read value by value.
    fn fill(&mut self, record: &mut Record) -> Result<()> {
        let Some((columns, rows)) = &mut self.others else { return Ok(()) };
        let row =
            reading(|| rows.next().transpose())?.ok_or_else(|| bad_input!("it lacks rows"))?;
        let fields = row.into_columns();
        let field = |column: &usize| &fields[columns.partition_point(|own| own < column)].1;
        if self.reads_ids {
            let id = |column| Id::Json(field(column).to_json_value().to_string());
            record.ids = self.choice.ids.iter().map(id).collect();
        }
        if self.as_numbers.is_none() {
            let inputs = Vec::from_iter(self.choice.inputs.iter().map(field));
            record.content = self.input_of(&inputs).map_or_else(Content::Bad, Content::Input);
        }
        Ok(())
    }

    fn input_of(&self, fields: &[&Field]) -> Result<Input> {
        let names = self.choice.inputs.iter().map(|&column| &self.names[column]);
        let null = names.clone().zip(fields).find(|(_, field)| matches!(field, Field::Null));
        if let Some((name, _)) = null.filter(|_| self.takes != Cells::Any || fields.len() == 1) {
            bail!("column {} is null", quoted(name));
        }
        if let [only] = fields
            && let Some(file) = file_in(only)
        {
            return match str::from_utf8(&file) {
                // Older programs store text as bytes.
                Ok(text) if self.takes.are_text() => Ok(Input::Texts(vec![text.to_owned()])),
                _ => Ok(Input::File(image::media_type_of(&file).into(), file)),
            };
        }
        let values = Vec::from_iter(fields.iter().map(|field| field.to_json_value().to_string()));
        let inputs = names.cloned().zip(values.iter().map(String::as_str)).collect();
        Ok(Input::Json(request_of(inputs, Vec::new(), self.takes, self.keeps_names)))
    }
}

/// Hugging Face's datasets keep an image as `bytes`, beside its `path`.
fn file_in(field: &Field) -> Option<Bytes> {
    match field {
        Field::Bytes(bytes) => Some(Bytes::copy_from_slice(bytes.data())),
        Field::Group(row) => file_in(row.get_column_iter().find(|(name, _)| *name == "bytes")?.1),
        _ => None,
    }
}

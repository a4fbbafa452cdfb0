//! Turns spooled answers into a Parquet file. They are read twice: for their types, and to be written.

use std::io::{BufReader, Read, Seek, Write};

use berth_core::{bad_input, error::Error};
use parquet::{
    errors::{ParquetError, Result},
    schema::types::{Type, TypePtr},
};
use serde_json::Value;

use super::{column::Leaf, groups::Groups, kind::Kind, output::Output, spool::Entry};

const GROUP_BYTES: u64 = 32 << 20;
const GROUP_ROWS: u64 = 1 << 17;

pub enum Ids {
    /// The spool has them, and these are their names.
    Spooled(Vec<String>),
    /// From a Parquet file: their fields, and the leaves of those.
    Copied(Vec<TypePtr>, Vec<Leaf>),
}

/// Where an entry has a column's value.
enum Place {
    Id(usize),
    /// A JSON pointer.
    Answer(String),
    Tensor(String),
    Error,
}

struct Table {
    copied: Vec<Leaf>,
    outputs: Vec<(Place, Output)>,
    /// Those that have yet to be written.
    rows: usize,
}

/// `marks` adds a column of errors. `is_narrow` says that vectors have 32 bits.
pub fn write(
    spool: impl Read + Seek,
    file: impl Write + Send,
    ids: Ids,
    marks: bool,
    is_narrow: bool,
) -> Result<(), Error> {
    let written = try_write(BufReader::new(spool), file, ids, marks, is_narrow);
    written.map_err(|error| bad_input!("the answers cannot be written as Parquet: {error}"))
}

fn try_write(
    mut spool: BufReader<impl Read + Seek>,
    file: impl Write + Send,
    ids: Ids,
    marks: bool,
    is_narrow: bool,
) -> Result<()> {
    let (names, mut fields, copied) = match ids {
        Ids::Spooled(names) => (names, Vec::new(), Vec::new()),
        Ids::Copied(fields, leaves) => (Vec::new(), fields, leaves),
    };
    let (mut outputs, rows) = plan(&mut spool, &names, is_narrow)?;
    if marks || outputs.is_empty() {
        outputs.push((Place::Error, Output::for_json("error", &Kind::Text, false)));
    }
    for (_, output) in &mut outputs {
        while fields.iter().any(|field| field.name() == output.name) {
            output.name.insert_str(0, "output_");
        }
        fields.push(output.field()?);
    }
    // A power of two is the same however the spool's entries were cut.
    let fitting = GROUP_BYTES * rows / spool.stream_position()?.max(1);
    let group_rows = 1 << fitting.clamp(1, GROUP_ROWS).ilog2();

    let schema = Type::group_type_builder("schema").with_fields(fields).build()?;
    let mut file = Groups::new(file, schema.into())?;
    let mut table = Table { copied, outputs, rows: 0 };
    spool.rewind()?;
    while let Some(entry) = Entry::read(&mut spool)? {
        let tensors = entry.tensors.iter().map(|listed| listed.read(&mut spool));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        let mut done = 0;
        while done < entry.rows {
            let rows = done..entry.rows.min(done + group_rows - table.rows);
            for (place, output) in &mut table.outputs {
                let is_its = |name: &String| matches!(&*place, Place::Tensor(own) if own == name);
                match entry.tensors.iter().position(|listed| is_its(&listed.name)) {
                    Some(index) => output.push_tensor(&tensors[index].slice_rows(rows.clone())),
                    None => rows.clone().for_each(|row| push(output, place, &entry, row)),
                }
            }
            table.rows += rows.len();
            done = rows.end;
            if table.rows == group_rows {
                table.flush(&mut file)?;
            }
        }
    }
    table.flush(&mut file)?;
    file.close()
}

fn push(output: &mut Output, place: &Place, entry: &Entry, row: usize) {
    match place {
        Place::Id(index) => {
            output.push_json(&entry.ids[row * entry.ids.len() / entry.rows + index])
        }
        Place::Answer(path) => output.push_json(entry.output.pointer(path).unwrap_or(&Value::Null)),
        Place::Error => output.push_json(&entry.error.clone().into()),
        Place::Tensor(_) => output.push_json(&Value::Null),
    }
}

/// The columns that the answers need, and how many rows there are.
fn plan(
    spool: &mut BufReader<impl Read + Seek>,
    id_names: &[String],
    is_narrow: bool,
) -> Result<(Vec<(Place, Output)>, u64)> {
    let mut ids = vec![Kind::Unknown; id_names.len()];
    let mut answers = Kind::Unknown;
    let mut tensors = Vec::<Output>::new();
    let mut rows = 0;
    while let Some(entry) = Entry::read(spool)? {
        rows += entry.rows as u64;
        for (index, id) in entry.ids.iter().enumerate() {
            ids[index % id_names.len()].widen(id);
        }
        answers.widen(&entry.output);
        for listed in &entry.tensors {
            let output =
                Output::for_tensor(&listed.name, listed.datatype()?, listed.shape.len() - 1);
            match tensors.iter().find(|known| known.name == listed.name) {
                None => tensors.push(output),
                Some(known) if known.is_like(&output) => {}
                Some(_) => {
                    return Err(ParquetError::General(format!("{} changes its type", listed.name)));
                }
            }
            spool.seek_relative(listed.size()? as i64)?;
        }
    }
    let id = |(index, name): (usize, &String)| {
        (Place::Id(index), Output::for_json(name, &ids[index], false))
    };
    let mut outputs = Vec::from_iter(id_names.iter().enumerate().map(id));
    outputs.extend(tensors.into_iter().map(|output| (Place::Tensor(output.name.clone()), output)));
    outputs.extend(for_answers(&answers, String::new(), is_narrow));
    Ok((outputs, rows))
}

/// Objects have a column for each key, and a list around every answer is left out.
fn for_answers(kind: &Kind, path: String, is_narrow: bool) -> Vec<(Place, Output)> {
    match kind {
        Kind::Unknown => Vec::new(),
        Kind::List(item, true) if matches!(**item, Kind::List(..) | Kind::Object(_)) => {
            for_answers(item, path + "/0", is_narrow)
        }
        Kind::Object(fields) => Vec::from_iter(fields.iter().map(|(key, kind)| {
            let step = key.replace('~', "~0").replace('/', "~1");
            (Place::Answer(format!("{path}/{step}")), Output::for_json(key, kind, is_narrow))
        })),
        _ => vec![(Place::Answer(path), Output::for_json("output", kind, is_narrow))],
    }
}

impl Table {
    fn flush(&mut self, file: &mut Groups<impl Write + Send>) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        if rows == 0 {
            return Ok(());
        }
        let copied = self.copied.iter_mut().map(|leaf| leaf.read(rows));
        let outputs = self.outputs.iter_mut().map(|(_, output)| Ok(output.take()));
        file.add(copied.chain(outputs).collect::<Result<_>>()?)
    }
}

//! A body as records, one a line, and a reply with exactly one line for each of them.

use std::{borrow::Cow, ops::Range, sync::OnceLock};

use berth_core::{
    bad_input,
    error::{Error, Kind, Place, Result},
    format::Format,
    infer::Form,
    task::Item,
    text,
};
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub use crate::csv::cell;
use crate::{
    CsvHeader, Decoded, Hints,
    columns::{Columns, Expected},
    csv::{self, in_quotes, unquoted},
    decoded::DatatypeOf,
    json::{decode_records, parse},
    non_finite::Masked,
    numbers::Numbers,
    tasks::{images, item_of},
};

pub enum Content {
    Header,
    Input(Input),
    Bad(Error),
    /// Without its ids and its line's end.
    Answer(Vec<u8>),
}

/// What a record holds for the model.
#[derive(Clone)]
pub enum Input {
    Json(String),
    /// A line of CSV, with the places of its input cells unless all are.
    Numbers(String, Option<Vec<Range<usize>>>),
    /// The input cells of a line of text.
    Texts(Vec<String>),
    Image(Bytes),
}

impl Input {
    pub fn size(&self) -> usize {
        match self {
            Self::Json(text) | Self::Numbers(text, _) => text.len(),
            Self::Texts(texts) => texts.iter().map(String::len).sum(),
            Self::Image(file) => file.len(),
        }
    }

    fn as_written(&self) -> &str {
        if let Self::Json(text) | Self::Numbers(text, _) = self { text } else { "" }
    }

    /// Without the cells that are not the model's.
    pub fn text(&self, delimiter: u8) -> String {
        match self {
            Self::Numbers(line, Some(cells)) => {
                let cells = Vec::from_iter(cells.iter().map(|cell| line[cell.clone()].trim()));
                cells.join(&char::from(delimiter).to_string())
            }
            Self::Texts(texts) => texts.concat(),
            _ => self.as_written().to_owned(),
        }
    }

    pub fn into_item(self, takes_images: bool) -> Result<Item> {
        match self {
            Self::Image(file) => Ok(Item::Image(file)),
            Self::Texts(texts) if !takes_images => {
                item_of(texts).ok_or_else(|| bad_input!("a line holds one text, or two"))
            }
            cell => images::from_bytes(cell.text(b',').replace('"', "").into()),
        }
    }
}

pub struct Record {
    pub line: usize,
    /// As they were written.
    ids: Vec<String>,
    pub content: Content,
}

impl Record {
    fn new(line: usize, input: Result<Input>) -> Self {
        Self { line, ids: Vec::new(), content: input.map_or_else(Content::Bad, Content::Input) }
    }

    /// Leaves an empty answer in its place.
    pub fn take_input(&mut self) -> Option<Input> {
        match std::mem::replace(&mut self.content, Content::Answer(Vec::new())) {
            Content::Input(input) => return Some(input),
            other => self.content = other,
        }
        None
    }
}

pub struct Records {
    pub all: Vec<Record>,
    pub format: Format,
    /// `None` unless it is CSV.
    pub columns: Option<Columns>,
}

/// Reads a batch job's rows, each of which must get the answer that it would get alone. They are
/// CSV if they have `columns`. An error names no line, since a failed run is halved to find it.
pub fn decode_rows(
    rows: &[Input],
    columns: Option<&Columns>,
    datatype_of: DatatypeOf<'_>,
) -> Result<Decoded> {
    let hints = Hints { datatype_of, csv_header: CsvHeader::default() };
    let mut decoded = match columns {
        Some(columns) => decode_csv(rows, columns, hints)?,
        None => decode_records(rows.iter().map(|row| Ok((None, row.as_written()))), hints)?,
    };
    decoded.request.form = Form::SeparateRecords;
    Ok(decoded)
}

fn decode_csv(rows: &[Input], columns: &Columns, hints: Hints<'_>) -> Result<Decoded> {
    let numbers = Numbers::new((hints.datatype_of)("", 0));
    let mut table = csv::Table::new(numbers, columns.delimiter, Some(columns.inputs.len()));
    for row in rows {
        let pushed = match row {
            Input::Numbers(line, Some(cells)) => table.push_cells(
                columns.inputs.iter().copied().zip(cells.iter().map(|cell| &line[cell.clone()])),
            ),
            whole => table.push(whole.as_written(), hints.csv_header),
        };
        pushed.map_err(|error| match error.kind {
            // The file's header is known, so this is not it.
            Kind::StrayHeader if columns.names.is_some() => {
                bad_input!("its input cells are not numbers")
            }
            _ => error,
        })?;
    }
    table.ambiguity().map_or_else(|| table.finish(), Err)
}

/// The text, after `offset` lines of its file. With `marks`, a line that is not UTF-8 spoils only
/// itself, and its number is returned.
pub fn decode_text(bytes: &[u8], offset: usize, marks: bool) -> Result<(Cow<'_, str>, Vec<usize>)> {
    match text::decode_after(offset, bytes) {
        Err(_) if marks && !bytes.contains(&0) => {
            let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
            let ending = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
            let lines = (1..).zip(bytes.split(|&byte| byte == ending));
            let spoiled = lines.filter(|(_, line)| str::from_utf8(line).is_err());
            Ok((String::from_utf8_lossy(bytes), spoiled.map(|(number, _)| number).collect()))
        }
        text => Ok((text?, Vec::new())),
    }
}

/// Blank lines at the end are nothing, and any other is a bad record.
fn lines(text: &str) -> impl Iterator<Item = (usize, Result<&str>)> + Clone {
    let blank = || bad_input!("it is blank, and a record is expected");
    let lines = text::records(text).map(move |record| record.map_err(|_| blank()));
    (1..).zip(lines.map(|record| record.map(|(_, line)| line)))
}

fn is_whole(text: &str) -> bool {
    parse::<IgnoredAny>(&Masked::of(text).text).is_ok()
}

/// Whether a body that calls itself JSON is JSON Lines.
pub fn has_several_lines(text: &str) -> bool {
    let mut lines = lines(text);
    let first = lines.next().and_then(|(_, line)| line.ok());
    lines.next().is_some() && first.is_some_and(is_whole)
}

impl Records {
    pub fn from_json(text: &str) -> Self {
        let record = |(line, text): (usize, Result<&str>)| {
            Record::new(line, text.map(|text| Input::Json(text.to_owned())))
        };
        let is_one_document = !is_whole(text.lines().next().unwrap_or_default()) && is_whole(text);
        let all = if is_one_document {
            vec![record((1, Ok(&text.replace(['\r', '\n'], " "))))]
        } else {
            lines(text).map(record).collect()
        };
        Self { all, format: Format::JsonLines, columns: None }
    }

    pub fn from_image(file: Bytes) -> Self {
        let all = vec![Record::new(1, Ok(Input::Image(file)))];
        Self { all, format: Format::JsonLines, columns: None }
    }

    /// Each line is one text, whatever it holds.
    pub fn from_plain(text: &str, format: Format) -> Self {
        let record = |(line, text): (usize, Result<&str>)| {
            Record::new(line, text.map(|text| Input::Texts(vec![text.to_owned()])))
        };
        Self { all: lines(text).map(record).collect(), format, columns: None }
    }

    /// The pieces of one file share `known`, which the first of them sets.
    pub fn from_csv(text: &str, expected: Expected<'_>, known: &OnceLock<Columns>) -> Result<Self> {
        let columns = match known.get() {
            Some(columns) => columns,
            None => {
                let found = Columns::find(lines(text).filter_map(|(_, line)| line.ok()), expected)?;
                known.get_or_init(|| found)
            }
        };
        let Columns { delimiter, width, ref ids, ref inputs, is_text, .. } = *columns;

        let takes_whole_lines =
            !is_text && columns.names.is_none() && !expected.settings.chooses_columns();
        let is_plain = |text: &str| {
            takes_whole_lines
                && memchr::memchr_iter(delimiter, text.as_bytes()).count() + 1 == width
                && !text.contains('"')
        };
        let record = |(line, text): (usize, Result<&str>)| {
            if let Some(&text) = text.as_ref().ok().filter(|text| is_plain(text)) {
                return Record::new(line, Ok(Input::Numbers(text.to_owned(), None)));
            }
            let cells: Vec<&str> =
                text.iter().flat_map(|text| csv::raw_cells(text, delimiter)).collect();
            let picked = inputs.iter().map(|&column| cells[column]);
            let content = match text {
                Err(blank) => Content::Bad(blank),
                Ok(text) if columns.is_header(text) => Content::Header,
                Ok(text) if text.matches('"').count() % 2 == 1 => {
                    Content::Bad(bad_input!("a quote is not closed, and a record is one line"))
                }
                Ok(_) if cells.len() != width => {
                    let advice = "; quote text that has commas, or set --input-columns";
                    let advice = if is_text && cells.len() > width { advice } else { "" };
                    Content::Bad(bad_input!(
                        "it has {} cells, and needs {width}{advice}",
                        cells.len()
                    ))
                }
                Ok(_) if is_text => {
                    Content::Input(Input::Texts(picked.map(str::trim).map(unquoted).collect()))
                }
                Ok(text) => {
                    let start = |cell: &str| cell.as_ptr().addr() - text.as_ptr().addr();
                    let places = picked.map(|cell| start(cell)..start(cell) + cell.len());
                    Content::Input(Input::Numbers(text.to_owned(), Some(places.collect())))
                }
            };
            let ids =
                ids.iter().map(|&column| cells.get(column).copied().unwrap_or_default().to_owned());
            Record { line, ids: ids.collect(), content }
        };
        let all = lines(text).map(record).collect();
        Ok(Self { all, format: Format::Csv, columns: Some(columns.clone()) })
    }

    /// For a model that takes tensors too.
    pub fn hold_images(&self) -> bool {
        let delimiter = self.columns.as_ref().map_or(b',', |columns| columns.delimiter);
        self.all.iter().any(|record| match &record.content {
            Content::Input(Input::Json(text)) => images::are_in_json(text.as_bytes()),
            Content::Input(cells @ Input::Numbers(..)) => {
                images::is_in_cell(&cells.text(delimiter))
            }
            Content::Input(Input::Texts(_) | Input::Image(_)) => true,
            _ => false,
        })
    }

    /// `lines` are in order.
    pub fn spoil(&mut self, lines: &[usize]) {
        let is_spoiled = |record: &&mut Record| lines.binary_search(&record.line).is_ok();
        for record in self.all.iter_mut().filter(is_spoiled) {
            record.content = Content::Bad(bad_input!("it is not UTF-8 text; save it as UTF-8"));
        }
    }

    pub fn first_bad(&self) -> Option<Error> {
        self.all.iter().find_map(|record| match &record.content {
            Content::Bad(error) => Some(error.clone().at(Place::Line(record.line))),
            _ => None,
        })
    }

    pub fn count_bad(&self) -> usize {
        self.all.iter().filter(|record| matches!(record.content, Content::Bad(_))).count()
    }

    /// `columns` name the cells of an answer in CSV. With `marks`, each CSV line ends in an error
    /// cell, which is empty unless the record is bad.
    pub fn write(&self, format: Format, columns: &[String], marks: bool) -> Vec<u8> {
        let mut body = Vec::new();
        for record in &self.all {
            match format {
                Format::Csv => self.write_csv(record, columns, marks, &mut body),
                _ => self.write_json(record, columns, &mut body),
            }
            body.push(b'\n');
        }
        body
    }

    fn write_csv(&self, record: &Record, columns: &[String], marks: bool, body: &mut Vec<u8>) {
        for id in &record.ids {
            let is_one_cell = !id.contains([',', '"']) || in_quotes(&unquoted(id)) == *id;
            let id = if is_one_cell { id } else { &in_quotes(&unquoted(id)) };
            body.extend_from_slice(id.as_bytes());
            body.push(b',');
        }
        let error = match &record.content {
            Content::Answer(answer) => {
                body.extend_from_slice(answer);
                String::new()
            }
            Content::Bad(cause) => {
                body.extend(std::iter::repeat_n(b',', columns.len().saturating_sub(1)));
                cell(&format!("line {}: {cause}", record.line))
            }
            Content::Header | Content::Input(_) => {
                let names = Vec::from_iter(columns.iter().map(|name| cell(name)));
                body.extend(names.join(",").into_bytes());
                "error".to_owned()
            }
        };
        if marks {
            body.push(b',');
            body.extend(error.into_bytes());
        }
    }

    fn write_json(&self, record: &Record, columns: &[String], body: &mut Vec<u8>) {
        let names =
            self.columns.iter().flat_map(|all| all.ids.iter().map(|&column| all.name_of(column)));
        let mut object: Value = names.zip(record.ids.iter().map(|id| unquoted(id))).collect();
        match &record.content {
            Content::Answer(answer) if record.ids.is_empty() => return body.extend(answer),
            Content::Answer(answer) => {
                let start = object.to_string();
                return body.extend(
                    [&start.as_bytes()[..start.len() - 1], br#","output":"#, answer, b"}"].concat(),
                );
            }
            Content::Bad(cause) => {
                object["error"] = cause.to_string().into();
                object["line"] = record.line.into();
            }
            Content::Header | Content::Input(_) => object = json!({"header": columns}),
        }
        body.extend(object.to_string().into_bytes());
    }
}

/// The names in a reply's header line.
pub fn names_in(line: &[u8]) -> Vec<String> {
    csv::raw_cells(String::from_utf8_lossy(line).trim_end(), b',').map(unquoted).collect()
}

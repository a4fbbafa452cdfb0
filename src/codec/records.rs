//! A body as records, one a line, and a reply with exactly one line for each of them.

use std::{collections::HashMap, sync::OnceLock};

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{CsvHeader, Format, csv, json::parse};
use crate::{
    config::RecordSettings,
    error::{Error, Result, quoted},
};

/// What the Hugging Face container calls a text model's column.
const TEXT_HEADER: &str = "inputs";

pub enum Content {
    Header,
    /// A JSON line, or the input cells of a CSV line.
    Input(String),
    Bad(Error),
    /// Without its ids and its line's end.
    Answer(Vec<u8>),
}

pub struct Record {
    pub line: usize,
    /// As they were written.
    ids: Vec<String>,
    pub content: Content,
}

pub struct Sheet {
    pub records: Vec<Record>,
    /// `None` for JSON.
    pub delimiter: Option<char>,
    id_names: Vec<String>,
}

/// Blank lines at the end are nothing, and any other is a bad record.
fn lines(text: &str) -> impl Iterator<Item = (usize, Result<&str>)> + Clone {
    let blank = || Error::bad_input("it is blank, and a record is expected");
    (1..).zip(
        crate::text::records(text)
            .map(move |record| record.map(|(_, line)| line).map_err(|_| blank())),
    )
}

fn is_whole(text: &str) -> bool {
    parse::<IgnoredAny>(text).is_ok()
}

/// Whether a body that calls itself JSON is JSON Lines.
pub fn has_several_lines(text: &str) -> bool {
    let mut lines = lines(text);
    let first = lines.next().and_then(|(_, line)| line.ok());
    lines.next().is_some() && first.is_some_and(is_whole)
}

impl Sheet {
    pub fn from_json(text: &str) -> Self {
        let record = |(line, text): (usize, Result<&str>)| Record {
            line,
            ids: Vec::new(),
            content: text.map_or_else(Content::Bad, |text| Content::Input(text.to_owned())),
        };
        let is_one_document = !is_whole(text.lines().next().unwrap_or_default()) && is_whole(text);
        let records = match is_one_document {
            true => vec![record((1, Ok(&text.replace(['\r', '\n'], " "))))],
            false => lines(text).map(record).collect(),
        };
        Self { records, delimiter: None, id_names: Vec::new() }
    }

    /// `header` is the declared one. For text, a first line of `inputs` declares itself. The
    /// pieces of one file share `width`.
    pub fn from_csv(
        text: &str,
        header: CsvHeader<'_>,
        settings: &RecordSettings,
        is_text: bool,
        width: &OnceLock<usize>,
    ) -> Result<Self> {
        let first = lines(text).find_map(|(_, line)| line.ok()).unwrap_or_default();
        // Prose is full of semicolons.
        let delimiter = if is_text { b',' } else { csv::delimiter_of(first) };
        let names_itself =
            header.is_present || (is_text && csv::cells(first, delimiter).eq([TEXT_HEADER]));
        let own = names_itself.then(|| csv::cells(first, delimiter).map(str::to_owned).collect());
        let names: Option<Vec<String>> = header.names.map(<[String]>::to_vec).or(own);
        if let Some(names) = names
            .as_ref()
            .filter(|names| header.is_present && !csv::cells(first, delimiter).eq(*names))
        {
            return Err(Error::bad_input(format!(
                "line 1: this is not the header that --csv-header declares, {}",
                names.join(",")
            )));
        }
        let width = *width
            .get_or_init(|| names.as_ref().map_or_else(|| usual_width(text, delimiter), Vec::len));
        let ids = columns(&settings.id_columns, names.as_deref(), width, "--id-columns")?;
        let inputs = match &settings.input_columns {
            Some(chosen) => columns(chosen, names.as_deref(), width, "--input-columns")?,
            None => (0..width).filter(|column| !ids.contains(column)).collect(),
        };
        if inputs.is_empty() || (is_text && inputs.len() > 1) {
            let count = inputs.len();
            return Err(Error::bad_input(format!(
                "the lines have {count} input cells; quote text that has commas, or set --input-columns"
            )));
        }

        let (mut buffer, joint) = ([0; 4], char::from(delimiter));
        let joint = &*joint.encode_utf8(&mut buffer);
        let takes_whole_lines = !is_text && names.is_none() && !settings.chooses_columns();
        let is_plain = |text: &str| {
            let cuts = memchr::memchr_iter(delimiter, text.as_bytes()).count();
            takes_whole_lines && cuts + 1 == width && !text.contains('"')
        };
        let record = |(line, text): (usize, Result<&str>)| {
            if let Some(&text) = text.as_ref().ok().filter(|text| is_plain(text)) {
                return Record { line, ids: Vec::new(), content: Content::Input(text.to_owned()) };
            }
            let cells: Vec<&str> =
                text.iter().flat_map(|text| csv::raw_cells(text, delimiter)).collect();
            let content = match text {
                Err(blank) => Content::Bad(blank),
                Ok(text)
                    if names
                        .as_ref()
                        .is_some_and(|names| csv::cells(text, delimiter).eq(names)) =>
                {
                    Content::Header
                }
                Ok(text) if text.matches('"').count() % 2 == 1 => Content::Bad(Error::bad_input(
                    "a quote is not closed, and a record is one line",
                )),
                Ok(_) if cells.len() != width => Content::Bad(Error::bad_input(format!(
                    "it has {} cells, but the lines have {width}",
                    cells.len()
                ))),
                Ok(_) if is_text => Content::Input(unquoted(cells[inputs[0]])),
                Ok(_) => Content::Input(
                    inputs.iter().map(|&column| cells[column]).collect::<Vec<_>>().join(joint),
                ),
            };
            let ids =
                ids.iter().map(|&column| cells.get(column).copied().unwrap_or_default().to_owned());
            Record { line, ids: ids.collect(), content }
        };
        let name = |&column: &usize| {
            names.as_ref().map_or(format!("column_{}", column + 1), |names| names[column].clone())
        };
        Ok(Self {
            records: lines(text).map(record).collect(),
            delimiter: Some(delimiter.into()),
            id_names: ids.iter().map(name).collect(),
        })
    }

    pub fn first_bad(&self) -> Option<Error> {
        self.records.iter().find_map(|record| match &record.content {
            Content::Bad(error) => Some(error.clone().at(format_args!("line {}", record.line))),
            _ => None,
        })
    }

    pub fn count_bad(&self) -> usize {
        self.records.iter().filter(|record| matches!(record.content, Content::Bad(_))).count()
    }

    /// `columns` name the cells of an answer in CSV. With `marks`, each CSV line ends in an error
    /// cell, which is empty unless the record is bad.
    pub fn write(&self, format: Format, columns: &[String], marks: bool) -> Vec<u8> {
        let mut body = Vec::new();
        for record in &self.records {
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
            let is_one_cell = id.starts_with('"') || !id.contains(',');
            body.extend(if is_one_cell { id.clone() } else { cell(id) }.into_bytes());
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
                body.extend(
                    columns
                        .iter()
                        .map(|name| cell(name))
                        .collect::<Vec<_>>()
                        .join(",")
                        .into_bytes(),
                );
                "error".to_owned()
            }
        };
        if marks {
            body.push(b',');
            body.extend(error.into_bytes());
        }
    }

    fn write_json(&self, record: &Record, columns: &[String], body: &mut Vec<u8>) {
        let ids = self.id_names.iter().zip(&record.ids);
        let mut object: Value = ids.map(|(name, id)| (name.as_str(), unquoted(id))).collect();
        match &record.content {
            Content::Answer(answer) if record.ids.is_empty() => return body.extend(answer),
            Content::Answer(answer) => {
                let start = object.to_string();
                return body.extend(
                    [&start.as_bytes()[..start.len() - 1], br#","output":"#, answer, b"}"].concat(),
                );
            }
            Content::Bad(cause) => {
                (object["error"], object["line"]) = (cause.message[..].into(), record.line.into())
            }
            Content::Header | Content::Input(_) => object = json!({"header": columns}),
        }
        body.extend(object.to_string().into_bytes());
    }
}

/// The commonest, so that a bad first line does not condemn the others.
fn usual_width(text: &str, delimiter: u8) -> usize {
    let mut counts = HashMap::new();
    for (number, line) in lines(text) {
        if let Ok(line) = line {
            counts
                .entry(csv::raw_cells(line, delimiter).count())
                .or_insert((0, std::cmp::Reverse(number)))
                .0 += 1;
        }
    }
    counts.into_iter().max_by_key(|&(_, rank)| rank).map_or(1, |(width, _)| width)
}

/// Each choice is a name in the header, a number from 1, or a range such as `2-33`.
fn columns(
    chosen: &[String],
    names: Option<&[String]>,
    width: usize,
    setting: &str,
) -> Result<Vec<usize>> {
    let mut all = Vec::new();
    for choice in chosen {
        let by_name = names.and_then(|names| names.iter().position(|name| name == choice));
        let (first, last) = choice.split_once('-').unwrap_or((choice, choice));
        let by_number = first.parse::<usize>().ok().zip(last.parse().ok());
        match by_name.map(|index| (index + 1, index + 1)).or(by_number) {
            Some((first @ 1.., last)) if first <= last && last <= width => {
                all.extend(first - 1..last)
            }
            _ => {
                let choice = quoted(choice);
                return Err(Error::bad_input(format!(
                    "{setting} names {choice}, which is not among the {width} columns; a name needs --csv-header"
                )));
            }
        }
    }
    Ok(all)
}

fn unquoted(cell: &str) -> String {
    let inner = cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.map_or_else(|| cell.to_owned(), |inner| inner.replace("\"\"", "\""))
}

/// Text as one cell on one line: a line's end becomes `\n`, and so a backslash is doubled.
pub fn cell(text: &str) -> String {
    let text = text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r");
    match text.is_empty() || text.contains([',', '"']) || text.trim() != text {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    }
}

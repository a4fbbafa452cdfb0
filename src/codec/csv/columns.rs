//! The columns of a CSV file of records: what parts them, how many there are, and what each is for.

use std::{cmp::Reverse, collections::HashMap};

use berth_core::{
    bad_input, bail,
    error::{Error, Place, Result},
    records::{HeaderLine, RecordSettings},
};

use super::{
    cells::plain_cell,
    header::{self, Expected, Scope, is_figure},
    numbers::{delimiter_of, shows_decimal_point, stated_delimiter},
    rows::{Row, Rows, Syntax},
};
use crate::{
    choice::{Cells, Choice},
    names::{Names, bare},
};

/// How many rows decide the delimiter and the width.
const SAMPLE: usize = 256;

#[derive(Clone)]
pub struct Columns {
    pub delimiter: u8,
    pub width: usize,
    /// Empty if they have none.
    pub names: Vec<String>,
    pub choice: Choice,
    pub takes: Cells,
    /// The lines before this one are titles, or state the delimiter.
    pub first_line: usize,
    /// The first line is the header.
    pub has_header: bool,
    /// Nothing says that the first line is no header.
    pub may_have_header: bool,
    /// Some programs end each row with a delimiter.
    may_have_empty_end: bool,
    /// A space follows every delimiter, and is no part of the text.
    pub is_padded: bool,
    /// So that 1.200 is not twelve hundred.
    pub has_decimal_point: bool,
    /// Each row goes to a script as it is.
    pub is_opaque: bool,
}

impl Columns {
    /// From the start of a file, which is all of it if `is_final`.
    pub fn find(start: &[u8], is_final: bool, expected: Expected<'_>) -> Result<Self> {
        let read = |delimiter| Rows::after(0, start, Syntax::Csv(delimiter), is_final);
        let first = read(b',').next();
        if first.is_none() {
            // An empty file has no columns to choose.
            let settings = &RecordSettings::default();
            let expected = Expected { names: None, settings, takes: Cells::Any, ..expected };
            return Self::with(b',', &[], None, expected);
        }
        let stated = first.as_ref().and_then(|row| stated_delimiter(&row.text));
        let skipped = match expected.header_line {
            HeaderLine::At(line) => line - 1,
            _ => 0,
        };
        let skipped = skipped.max(usize::from(stated.is_some()));
        let delimiters = match stated {
            Some(delimiter) => vec![delimiter],
            None if expected.has_tabs => vec![b'\t'],
            None => b",;\t|".to_vec(),
        };
        let sample = |delimiter| {
            let rows = read(delimiter).skip_while(|row| row.line <= skipped);
            let rows = Vec::from_iter(rows.take(SAMPLE));
            (delimiter, header::find(&rows, expected), rows)
        };
        let samples = Vec::from_iter(delimiters.into_iter().map(sample));

        // A cell may hold any other delimiter, so a header decides, or else most rows do.
        let readings = samples.iter().map(|(delimiter, header, rows)| {
            let columns = header.clone().and_then(|at| Self::with(*delimiter, rows, at, expected));
            let header_width = match header {
                Ok(index) => index.map_or(0, |index| rows[index].width()),
                Err(_) => usual_width(rows),
            };
            let fit = columns.as_ref().map_or((0, 0), |columns| columns.fit(rows));
            ((if header_width > 1 { header_width } else { 0 }, fit), columns)
        });
        // The first wins a tie, even if it is an error.
        let best = readings.min_by_key(|(rank, _)| Reverse(*rank));
        let mut columns = best.ok_or_else(|| Error::internal("there is no delimiter"))?.1?;
        columns.first_line = columns.first_line.max(skipped + 1);
        let was_guessed = expected.header_line == HeaderLine::Auto && columns.names.is_empty();
        if was_guessed
            && expected.scope == Scope::File
            && expected.takes.are_text()
            && read(columns.delimiter).next().is_some_and(|row| header::is_like_names(&row))
        {
            tracing::warn!("line 1 is read as a record; if it is a header, set --header-line 1");
        }
        if columns.is_opaque && stated.is_none() && !expected.has_tabs {
            columns.delimiter = first.map_or(b',', |row| delimiter_of(&row.text));
        }
        Ok(columns)
    }

    /// How many rows make sense, and how many have the right width.
    fn fit(&self, rows: &[Row<'_>]) -> (usize, usize) {
        let rows = Vec::from_iter(rows.iter().filter(|row| self.fits(row)));
        // With no delimiter in it, every row has the same width.
        let even = rows.len() * usize::from(self.width > 1);
        // Under another delimiter, 1,2 would be one number.
        if even == 0 && self.names.is_empty() && self.delimiter != b',' {
            return (0, 0);
        }
        if !self.takes.are_text() {
            let has_numbers = |row: &&&Row<'_>| self.inputs_of(row).into_iter().all(is_figure);
            return (rows.iter().filter(has_numbers).count(), even);
        }
        // Prose is full of commas and semicolons, and ids are not.
        let has_bare_ids = |row: &&&Row<'_>| {
            let mut ids = self.choice.ids.iter().filter_map(|&column| row.cells().nth(column));
            row.has_quotes() || ids.all(|id| !id.contains([',', ';', '\t']))
        };
        (rows.iter().filter(has_bare_ids).count().min(even), even)
    }

    fn with(
        delimiter: u8,
        rows: &[Row<'_>],
        header: Option<usize>,
        expected: Expected<'_>,
    ) -> Result<Self> {
        let Expected { settings, takes, .. } = expected;
        let header = header.map(|index| &rows[index]);
        let own = header.map(names_of);
        let names = expected.names.or(own.as_deref()).unwrap_or_default();
        let ends_empty = |row: &Row<'_>| row.text.ends_with(char::from(delimiter));
        let has_empty_end = expected.scope == Scope::File
            && takes == Cells::Numbers
            && settings.input_columns.is_none()
            && rows.len() > 1
            && rows.iter().all(ends_empty);
        let width = match names.len() {
            // Text may hold unquoted commas, so its rows cannot show their width.
            0 if takes.are_text() && settings.input_columns.is_none() => {
                Choice::count_ids(settings)? + 1 + usize::from(takes == Cells::Pair)
            }
            0 if has_empty_end => usual_width(rows) - 1,
            0 => usual_width(rows),
            count => count,
        };
        let mut columns = Self {
            delimiter,
            width,
            names: names.to_vec(),
            choice: Choice::new(settings, names, width)?,
            takes,
            first_line: header.map_or(1, |row| row.line),
            has_header: header.is_some(),
            may_have_header: names.is_empty() && expected.header_line != HeaderLine::None,
            may_have_empty_end: has_empty_end || (header.is_some() && width > 1),
            is_padded: false,
            has_decimal_point: false,
            is_opaque: takes == Cells::Any && names.is_empty() && !settings.chooses_columns(),
        };
        columns.choice.check(names, takes, settings.input_columns.is_some())?;
        if let (Some(declared), Some(own)) = (expected.names, own) {
            columns.rearrange(own, expected.scope).map_err(|error| {
                let names = declared.join(",");
                bad_input!("this is not the header that --csv-header declares, {names}")
                    .at(Place::Line(columns.first_line))
                    .advise(error)
            })?;
        }
        let is_whole = |row: &&Row<'_>| row.line >= columns.first_line && columns.fits(row);
        let rows = Vec::from_iter(rows.iter().filter(is_whole));
        let is_padded = |row: &&Row<'_>| {
            row.has_quotes() || row.cells().skip(1).all(|cell| cell.starts_with(' '))
        };
        let has_point =
            |row: &&Row<'_>| columns.inputs_of(row).into_iter().any(shows_decimal_point);
        let has_decimal_point = rows.iter().any(has_point);
        let is_padded = columns.width > 1
            && rows.iter().any(|row| !row.has_quotes())
            && rows.iter().all(is_padded);
        Ok(Self { is_padded, has_decimal_point, ..columns })
    }

    /// Finds the declared columns in the file's `own` header.
    fn rearrange(&mut self, mut own: Vec<String>, scope: Scope) -> Result<()> {
        let known = Names::new(&own);
        let mut moved = Vec::new();
        for column in self.choice.ids.iter_mut().chain(&mut self.choice.inputs) {
            let place = known.position(&self.names[*column])?;
            moved.push((std::mem::replace(column, place), place));
        }
        let is_same = own.len() == self.width && moved.iter().all(|(from, to)| from == to);
        if scope == Scope::Piece && !is_same {
            bail!("its columns stand elsewhere, and the file's later pieces have no header");
        }
        moved.into_iter().for_each(|(from, to)| own[to].clone_from(&self.names[from]));
        self.width = own.len();
        self.names = own;
        Ok(())
    }

    pub fn fits(&self, row: &Row<'_>) -> bool {
        let width = row.width();
        let has_empty_rest = || row.cells().skip(self.width).all(|cell| bare(cell).is_empty());
        width == self.width || (self.may_have_empty_end && width > self.width && has_empty_rest())
    }

    /// For a row that [fits](Self::fits).
    pub fn inputs_of<'a>(&self, row: &'a Row<'_>) -> Vec<&'a str> {
        let cells = Vec::from_iter(row.cells());
        self.choice.inputs.iter().map(|&column| cells[column]).collect()
    }

    /// Whether the model gets every cell of this row, in order.
    pub fn takes_all_of(&self, row: &Row<'_>) -> bool {
        self.is_opaque || self.choice.inputs.iter().copied().eq(0..row.width())
    }

    /// Files that were joined repeat their header, and it must be the same.
    pub fn is_header(&self, row: &Row<'_>) -> Result<bool> {
        if self.has_header && row.line == self.first_line {
            return Ok(true);
        }
        // pandas' numbers for names may as well be a record.
        if self.names.first().is_none_or(|name| self.has_header && is_figure(name)) {
            return Ok(false);
        }
        if self.width == 1 {
            return Ok(row.cells().map(bare).eq(&self.names));
        }
        let is_same = |name: &String, cell| name.eq_ignore_ascii_case(bare(cell));
        let is_name = |cell| self.names.iter().any(|name| is_same(name, cell));
        if !row.cells().take(self.width.min(8)).all(is_name) || !self.fits(row) {
            return Ok(false);
        }
        if !self.names.iter().zip(row.cells()).all(|(name, cell)| is_same(name, cell)) {
            let error = bad_input!("this is not the header that the lines before it follow");
            return Err(error.at(Place::Line(row.line)).advise("keep each table in its own file"));
        }
        Ok(true)
    }

    pub fn join<'a>(&self, cells: impl Iterator<Item = &'a str>) -> String {
        let cells = Vec::from_iter(cells.map(|cell| plain_cell(cell, self.delimiter)));
        cells.join(&char::from(self.delimiter).to_string())
    }

    /// A line with the names of the inputs, if the columns have names.
    pub fn input_header(&self) -> Option<String> {
        let names = self.choice.inputs.iter().map(|&column| self.names[column].as_str());
        (!self.names.is_empty()).then(|| self.join(names) + "\n")
    }
}

/// Without the empty cells at its end.
fn names_of(header: &Row<'_>) -> Vec<String> {
    let mut names = Vec::from_iter(header.cells().map(|cell| bare(cell).to_owned()));
    while names.len() > 1 && names.pop_if(|name| name.is_empty()).is_some() {}
    names
}

/// The commonest, so that a bad first row does not condemn the others.
fn usual_width(rows: &[Row<'_>]) -> usize {
    let mut counts = HashMap::new();
    for (index, row) in rows.iter().filter(|row| !row.is_blank()).enumerate() {
        counts.entry(row.width()).or_insert((0, Reverse(index))).0 += 1;
    }
    counts.into_iter().max_by_key(|&(_, rank)| rank).map_or(1, |(width, _)| width)
}

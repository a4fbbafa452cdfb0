//! CSV bodies as people save them: one row a line, always 2-D.

use std::borrow::Cow;

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Place, Result, quoted},
    infer::Form,
    text,
};

use crate::{
    CsvHeader, Decoded, Hints,
    numbers::{Numbers, is_number},
};

/// The text of a body that is one cell.
pub fn sole_cell(text: &str) -> Result<String> {
    let line = text.trim_end_matches(['\r', '\n']);
    match raw_cells(line, b',').collect::<Vec<_>>()[..] {
        [cell] if !line.contains('\n') && line.matches('"').count().is_multiple_of(2) => {
            Ok(unquoted(cell))
        }
        _ => Err(bad_input!(
            "a text in CSV is one cell on one line; quote it if it has commas or quotes"
        )),
    }
}

pub fn decode(text: &str, hints: Hints<'_>) -> Result<Decoded> {
    let mut records = text::records(text).peekable();
    // Excel's way to state the delimiter.
    let stated = records.next_if(
        |record| matches!(record, Ok((_, line)) if line.len() == 5 && line.starts_with("sep=")),
    );
    let delimiter = match (stated, records.peek()) {
        (Some(Ok((_, line))), _) => line.as_bytes()[4],
        (_, Some(Ok((_, first)))) => delimiter_of(first),
        _ => b',',
    };
    let numbers = Numbers::new((hints.datatype_of)("", 0));
    let columns = hints.csv_header.names.map(<[String]>::len);
    let mut table = Table::new(numbers, delimiter, columns);
    let mut first_grouped = None;
    for record in records {
        let (number, line) = record?;
        table.push(line, hints.csv_header).map_err(|error| error.at(Place::Line(number)))?;
        first_grouped = first_grouped.or(table.may_be_grouped.as_ref().map(|_| number));
    }
    if let Some((number, error)) = first_grouped.zip(table.ambiguity()) {
        return Err(error.at(Place::Line(number)));
    }
    table.finish()
}

fn delimiter_of(line: &str) -> u8 {
    let outside_quotes = || line.split('"').step_by(2);
    [b';', b'\t', b'|']
        .into_iter()
        .find(|&byte| outside_quotes().any(|part| part.contains(char::from(byte))))
        .unwrap_or(b',')
}

pub struct Table {
    numbers: Numbers,
    delimiter: u8,
    columns: Option<usize>,
    rows: usize,
    has_header: bool,
    /// The first decimal mark seen: a file that has both uses one of them for thousands.
    decimal_mark: Option<char>,
    /// Beside semicolons, 1.200 is twelve hundred unless another cell shows a decimal point.
    may_be_grouped: Option<String>,
    has_clear_decimal: bool,
}

impl Table {
    pub fn new(numbers: Numbers, delimiter: u8, columns: Option<usize>) -> Self {
        Self {
            numbers,
            delimiter,
            columns,
            rows: 0,
            has_header: false,
            decimal_mark: None,
            may_be_grouped: None,
            has_clear_decimal: false,
        }
    }

    pub fn push(&mut self, line: &str, header: CsvHeader<'_>) -> Result<()> {
        let is_first = self.rows == 0 && !self.has_header;
        let cells = || cells(line, self.delimiter);
        let count = if is_first && is_header(cells(), header)? {
            self.has_header = true;
            cells().count()
        } else {
            let before = self.numbers.len();
            let pushed = if self.is_plain(line) {
                self.push_plain(line)
            } else {
                cells().try_for_each(|cell| self.push_cell(cell))
            };
            pushed.map_err(|error| error.at(Place::Column(self.numbers.len() - before + 1)))?;
            self.rows += 1;
            self.numbers.len() - before
        };
        if let Some(width) = self.columns.filter(|&width| width != count) {
            let first = if is_first { "the declared header" } else { "the first line" };
            bail!("it has {count} cells, but {first} has {width}");
        }
        self.columns = Some(count);
        Ok(())
    }

    /// A row of cells that have been picked from a line, each with its place there.
    pub fn push_cells<'a>(
        &mut self,
        cells: impl Iterator<Item = (usize, &'a str)> + Clone,
    ) -> Result<()> {
        if self.rows == 0 {
            is_header(cells.clone().map(|(_, cell)| bare(cell)), CsvHeader::default())?;
        }
        self.rows += 1;
        cells.into_iter().try_for_each(|(index, cell)| {
            self.push_cell(bare(cell)).map_err(|error| error.at(Place::Column(index + 1)))
        })
    }

    /// For a cell whose mark nothing in the whole table has explained.
    pub fn ambiguity(&self) -> Option<Error> {
        self.may_be_grouped.as_deref().filter(|_| !self.has_clear_decimal).map(ambiguous)
    }

    pub fn finish(self) -> Result<Decoded> {
        let (Some(columns), 1..) = (self.columns, self.rows) else {
            bail!("the CSV has no rows of numbers");
        };
        let mut decoded =
            Decoded::unnamed(self.numbers.finish(vec![self.rows, columns])?, Form::Records);
        decoded.framing.csv_header = self.has_header;
        Ok(decoded)
    }

    /// Nearly every line is: it has only commas between its numbers, so no cell needs a closer look.
    fn is_plain(&self, line: &str) -> bool {
        let is_odd = |byte: u8| byte <= b'"' || !byte.is_ascii();
        // A fold has no early exit, so it is vectorised.
        self.delimiter == b','
            && self.decimal_mark != Some(',')
            && !line.bytes().fold(false, |any, byte| any | is_odd(byte))
    }

    fn push_plain(&mut self, line: &str) -> Result<()> {
        if line.contains('.') {
            self.decimal_mark = Some('.');
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b',', line.as_bytes()).chain([line.len()]) {
            match &line[start..end] {
                "" => self.push_cell("")?,
                cell => self.numbers.push(cell)?,
            }
            start = end + 1;
        }
        Ok(())
    }

    fn push_cell(&mut self, cell: &str) -> Result<()> {
        if cell.is_empty() {
            bail!("the cell is empty");
        }
        let Some(mark) = cell.chars().find(|mark| matches!(mark, '.' | ',')) else {
            return self.numbers.push(cell);
        };
        let number =
            if mark == ',' { Cow::Owned(cell.replacen(',', ".", 1)) } else { Cow::Borrowed(cell) };
        // Semicolons are used where the comma is the decimal mark; elsewhere 1,234 can be either.
        let is_ambiguous = mark == ',' && self.delimiter != b';' && could_group_thousands(cell);
        if is_ambiguous || *self.decimal_mark.get_or_insert(mark) != mark {
            return Err(ambiguous(cell));
        }
        if mark == '.' && self.delimiter == b';' && could_group_thousands(cell) {
            self.may_be_grouped.get_or_insert_with(|| cell.to_owned());
        } else {
            self.has_clear_decimal = true;
        }
        self.numbers.push(if mark == ',' && !is_number(&number) { cell } else { &number })
    }
}

fn ambiguous(cell: &str) -> Error {
    bad_input!(
        "{} is ambiguous; use one decimal mark throughout, and no thousands separators",
        quoted(cell)
    )
}

/// Headers are declared, never guessed: a line that only looks like one is an error.
fn is_header<'a>(
    cells: impl Iterator<Item = &'a str> + Clone,
    header: CsvHeader<'_>,
) -> Result<bool> {
    let is_word =
        |cell: &str| cell.contains(char::is_alphabetic) && !is_number(&cell.replace(',', "."));
    let looks_like_one = cells.clone().any(is_word) && !cells.clone().any(is_number);
    match header.names {
        None if header.is_present => Ok(true),
        Some(names) if cells.clone().eq(names) => Ok(true),
        Some(names) if looks_like_one || header.is_present => Err(Error::new(
            Kind::StrayHeader,
            format!("this is not the header that --csv-header declares, {}", names.join(",")),
        )),
        None if looks_like_one => Err(Error::new(
            Kind::StrayHeader,
            "this looks like a header, not numbers; remove it, or declare it with --csv-header \
             or, in a request, with Content-Type: text/csv; header=present",
        )),
        _ => Ok(false),
    }
}

fn could_group_thousands(cell: &str) -> bool {
    let (whole, rest) =
        cell.trim_start_matches(['-', '+']).split_once([',', '.']).unwrap_or_default();
    (1..=3).contains(&whole.len()) && !whole.starts_with('0') && rest.len() == 3
}

/// A line's cells, without their quotes and the spaces around them. The csv crate is not used
/// because it drops blank lines unseen, and reads a quote after a space as text.
pub fn cells(line: &str, delimiter: u8) -> impl Iterator<Item = &str> + Clone {
    raw_cells(line, delimiter).map(bare)
}

fn bare(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).map_or(cell, str::trim)
}

/// A line's cells, as they were written.
pub fn raw_cells(line: &str, delimiter: u8) -> impl Iterator<Item = &str> + Clone {
    let mut rest = Some(line);
    std::iter::from_fn(move || {
        let text = rest?;
        let mut in_quotes = false;
        let end = text.bytes().position(|byte| {
            in_quotes ^= byte == b'"';
            !in_quotes && byte == delimiter
        });
        rest = end.and_then(|end| text.get(end + 1..));
        Some(end.and_then(|end| text.get(..end)).unwrap_or(text))
    })
}

pub fn in_quotes(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

pub fn unquoted(cell: &str) -> String {
    let inner = cell.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.map_or_else(|| cell.to_owned(), |inner| inner.replace("\"\"", "\""))
}

/// Text as one cell on one line: a line's end becomes `\n`, and so a backslash is doubled. One is
/// also put before what a spreadsheet would run as a formula.
pub fn cell(text: &str) -> String {
    let text = text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r");
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && !is_number(text.trim());
    let text = if is_formula { format!("\\{text}") } else { text };
    let needs_quotes = text.is_empty() || text.contains([',', '"']) || text.trim() != text;
    if needs_quotes { in_quotes(&text) } else { text }
}

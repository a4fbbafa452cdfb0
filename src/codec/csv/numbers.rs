//! Rows of numbers as a tensor, which is always 2-D.

use std::borrow::Cow;

use berth_core::{
    bad_input, bail,
    error::{Error, Kind, Place, Result, quoted},
    infer::Form,
};

use super::{
    header::{is_figure, is_word},
    rows::{Row, Rows, Syntax},
};
use crate::{
    CsvHeader, Decoded, Hints,
    names::Names,
    numbers::{Numbers, is_number},
};

/// An ordinary request's body.
pub fn decode(text: &str, hints: Hints<'_>) -> Result<Decoded> {
    let first = text.split(['\r', '\n']).next().unwrap_or_default();
    let stated = stated_delimiter(first);
    let delimiter = stated.unwrap_or_else(|| delimiter_of(first));
    let rows = Rows::new(text.as_bytes(), Syntax::Csv(delimiter));
    let mut rows = rows.skip(usize::from(stated.is_some())).peekable();
    let mut width = hints.csv_header.names.map(|names| ("the declared header", names.len()));
    let mut picks = None;
    let mut has_header = false;
    if let Some(first) = rows.peek() {
        let found = read_header(first, hints.csv_header);
        picks = found.map_err(|error| error.at(Place::Line(first.line)))?;
        has_header = picks.is_some();
        if has_header || width.is_none() {
            width = Some(("the first line", first.width()));
        }
    }
    let mut table = Table::new(Numbers::new((hints.datatype_of)("", 0)), delimiter, false);
    let mut first_grouped = None;
    for row in rows.skip(usize::from(has_header)) {
        let mut push = || match width.filter(|&(_, width)| width != row.width()) {
            _ if row.is_blank() => bail!("it is blank, and a record is expected"),
            _ if row.has_open_quote => bail!("a quote is not closed"),
            Some((first, width)) => bail!("it has {} cells, but {first} has {width}", row.width()),
            None => table.push(&row, picks.as_deref()),
        };
        push().map_err(|error| error.at(Place::Line(row.line)))?;
        first_grouped = first_grouped.or(table.may_be_grouped.as_ref().map(|_| row.line));
    }
    if let Some((line, error)) = first_grouped.zip(table.ambiguity()) {
        return Err(error.at(Place::Line(line)));
    }
    let mut decoded = table.finish()?;
    decoded.framing.csv_header = has_header;
    Ok(decoded)
}

/// Excel's way to state it.
pub fn stated_delimiter(line: &str) -> Option<u8> {
    match line.trim_matches('"').as_bytes().strip_prefix(b"sep=")? {
        &[delimiter] => Some(delimiter),
        _ => None,
    }
}

pub fn delimiter_of(line: &str) -> u8 {
    let outside_quotes = || line.split('"').step_by(2);
    [b';', b'\t', b'|']
        .into_iter()
        .find(|&byte| outside_quotes().any(|part| part.contains(char::from(byte))))
        .unwrap_or(b',')
}

pub struct Table {
    numbers: Numbers,
    delimiter: u8,
    rows: usize,
    /// The first decimal mark seen: a file that has both uses one of them for thousands.
    decimal_mark: Option<char>,
    /// Beside semicolons, 1.200 is twelve hundred unless another cell shows a decimal point.
    may_be_grouped: Option<String>,
    has_clear_decimal: bool,
}

impl Table {
    /// `has_clear_decimal` says that other rows of the file have shown a decimal point.
    pub fn new(numbers: Numbers, delimiter: u8, has_clear_decimal: bool) -> Self {
        Self {
            numbers,
            delimiter,
            rows: 0,
            decimal_mark: None,
            may_be_grouped: None,
            has_clear_decimal,
        }
    }

    /// Adds the row's cells, or else those of them that are picked. All rows must be equally wide.
    pub fn push(&mut self, row: &Row<'_>, picks: Option<&[usize]>) -> Result<()> {
        self.rows += 1;
        let before = self.numbers.len();
        let pushed = match picks {
            Some(picks) => {
                let cells = Vec::from_iter(row.cells());
                picks.iter().try_for_each(|&column| self.push_cell(cells[column].trim()))
            }
            None if self.is_plain(&row.text) => self.push_plain(&row.text),
            None => row.cells().try_for_each(|cell| self.push_cell(cell.trim())),
        };
        pushed.map_err(|error| {
            let index = self.numbers.len() - before;
            error.at(Place::Column(picks.map_or(index, |picks| picks[index]) + 1))
        })
    }

    /// For a cell whose mark nothing in the whole table has explained.
    pub fn ambiguity(&self) -> Option<Error> {
        self.may_be_grouped.as_deref().filter(|_| !self.has_clear_decimal).map(ambiguous)
    }

    pub fn finish(self) -> Result<Decoded> {
        let Some(width) = self.numbers.len().checked_div(self.rows) else {
            bail!("the CSV has no rows of numbers");
        };
        Ok(Decoded::unnamed(self.numbers.finish(vec![self.rows, width])?, Form::Records))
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

/// A request's header is declared, never guessed. Returns the columns that the model gets, if the
/// row is that header.
fn read_header(row: &Row<'_>, header: CsvHeader<'_>) -> Result<Option<Vec<usize>>> {
    let is_like_one = header.is_present || looks_like_header(row.cells());
    let Some(names) = header.names else {
        if is_like_one && !header.is_present {
            let message = "this looks like a header, not numbers; remove it, or declare it with \
                --csv-header or, in a request, with Content-Type: text/csv; header=present";
            return Err(Error::new(Kind::StrayHeader, message));
        }
        return Ok(header.is_present.then(|| (0..row.width()).collect()));
    };
    let own = Vec::from_iter(row.cells().map(str::to_owned));
    if own == names {
        return Ok(Some((0..own.len()).collect()));
    }
    if !is_like_one {
        return Ok(None);
    }
    let own = Names::new(&own);
    let picks: Result<_> = names.iter().map(|name| own.position(name)).collect();
    picks.map(Some).map_err(|error| {
        let names = names.join(",");
        let message = format!("this is not the header that --csv-header declares, {names}");
        Error::new(Kind::StrayHeader, message).advise(error)
    })
}

pub fn looks_like_header<'a>(mut cells: impl Iterator<Item = &'a str> + Clone) -> bool {
    !cells.clone().any(is_figure) && cells.any(is_word)
}

pub fn shows_decimal_point(cell: &str) -> bool {
    cell.contains('.') && is_number(cell.trim()) && !could_group_thousands(cell.trim())
}

fn could_group_thousands(cell: &str) -> bool {
    let (whole, rest) =
        cell.trim_start_matches(['-', '+']).split_once([',', '.']).unwrap_or_default();
    (1..=3).contains(&whole.len()) && !whole.starts_with('0') && rest.len() == 3
}

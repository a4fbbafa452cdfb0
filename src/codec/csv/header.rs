//! Which row of a CSV file is its header, if any is.

use std::collections::HashSet;

use berth_core::{
    bad_input,
    error::{Error, Kind, Place, Result},
    records::{HeaderLine, RecordSettings},
    words::is_among,
};

use super::rows::Row;
use crate::{
    choice::{Cells, as_range},
    names::{bare, folded},
    numbers::is_number,
    tasks::PAIRS,
};

/// What the Hugging Face container calls a text model's column.
const TEXT_HEADER: &str = "inputs";
/// How far down a header is looked for.
const MOST_TITLE_ROWS: usize = 20;
const USUAL_NAMES: &str = "answer body category comment comments content context date description \
    document feedback guid id ids idx index input inputs key label message name passage prompt \
    prompts query question rating review reviews row sentence sentences subject summary text texts \
    title tweet uid uuid";
const MISSING_VALUES: &str = "\\n #n/a <na> n/a na none null";

/// How much of the data a text holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// An ordinary request.
    Body,
    /// SageMaker may have cut it from a file, and expects a line for each of its lines.
    Piece,
    File,
}

/// What is known of a file before it is read.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    /// From `--csv-header`.
    pub names: Option<&'a [String]>,
    pub header_line: HeaderLine,
    pub settings: &'a RecordSettings,
    pub takes: Cells,
    /// Whether the model reads a record's fields by their names, even if there is only one.
    pub keeps_names: bool,
    pub has_tabs: bool,
    pub scope: Scope,
}

#[derive(PartialEq, Eq)]
enum Verdict {
    Header,
    Unclear,
    Data,
}

/// The header's index among a file's first `rows`.
pub fn find(rows: &[Row<'_>], expected: Expected<'_>) -> Result<Option<usize>> {
    match expected.header_line {
        HeaderLine::None => return Ok(None),
        HeaderLine::At(line) => return Ok(rows.iter().position(|row| row.line >= line)),
        HeaderLine::Auto => {}
    }
    let top = &rows[..rows.len().min(MOST_TITLE_ROWS)];
    let is_text = expected.takes.are_text();
    let may_guess = match expected.scope {
        // A script that cannot read a header gets it marked, and the other rows answered.
        Scope::File => expected.takes != Cells::Any || !expected.settings.marks,
        Scope::Body | Scope::Piece => is_text && expected.settings.chooses_columns(),
    };
    let verdict = |index: usize| judge(&rows[index], &rows[index + 1..], expected.takes);
    let is_data = |row: &Row<'_>| row.width() > 1 && row.cells().any(is_figure);
    let first_data = top.iter().position(is_data).unwrap_or(top.len());
    let guessed = || {
        let mut candidates = (0..top.len()).take(first_data + 1).filter(|_| may_guess);
        candidates.find(|&index| verdict(index) == Verdict::Header)
    };
    let named = top.iter().position(|row| has_the_names(row, expected));
    let by_custom = top.first().filter(|row| is_customary(row, expected)).map(|_| 0);

    let Some(index) = named.or(by_custom).or_else(guessed) else {
        let first = top.iter().position(|row| !row.is_empty());
        let unclear = |&first: &usize| may_guess && verdict(first) == Verdict::Unclear;
        return match first.filter(unclear).filter(|_| expected.scope == Scope::File) {
            Some(first) => Err(unclear_header(rows[first].line)),
            None => Ok(None),
        };
    };
    let is_title = |row: &Row<'_>| filled(row) < filled(&rows[index]);
    match rows[..index].iter().find(|row| !is_title(row)) {
        None => Ok(Some(index)),
        // Files that were joined repeat their header.
        Some(_) if expected.names.is_some() && index > first_data => Ok(None),
        Some(_) if expected.scope != Scope::File => Ok(None),
        Some(above) => {
            let line = rows[index].line;
            let error =
                bad_input!("this may be a title or data, as line {line} looks like a header");
            let advice = format!("set --header-line to {line} if it is one, and else to none");
            Err(error.at(Place::Line(above.line)).advise(advice))
        }
    }
}

fn unclear_header(line: usize) -> Error {
    Error::new(Kind::StrayHeader, "this may be a header or data")
        .at(Place::Line(line))
        .advise(format!("set --header-line to {line} if it is a header, and else to none"))
}

fn filled(row: &Row<'_>) -> usize {
    row.cells().filter(|cell| !bare(cell).is_empty()).count()
}

/// Whether it has most of the declared names, or most of those that choose columns.
fn has_the_names(row: &Row<'_>, Expected { names, settings, .. }: Expected<'_>) -> bool {
    let cells: HashSet<String> = row.cells().map(folded).collect();
    let chosen = settings.chosen_columns();
    let chosen = Vec::from_iter(chosen.filter(|choice| as_range(choice).is_none()));
    let wanted = names.map_or(chosen, Vec::from_iter);
    2 * wanted.iter().filter(|name| cells.contains(&folded(name))).count() > wanted.len()
}

/// For text, a first line such as `inputs` declares itself.
fn is_customary(row: &Row<'_>, Expected { takes, names, .. }: Expected<'_>) -> bool {
    let cells = Vec::from_iter(row.cells().take(3).map(folded));
    let is_pair = PAIRS.iter().any(|&[a, b]| cells == [a, b] || cells == [b, a]);
    names.is_none()
        && ((takes.may_be_pair() && is_pair) || (takes.are_text() && cells == [TEXT_HEADER]))
}

/// Whether a row is a header, by its own words and by what stands `below` them.
fn judge(row: &Row<'_>, below: &[Row<'_>], takes: Cells) -> Verdict {
    let all = Vec::from_iter(row.cells().map(bare));
    let cells = Vec::from_iter(all.iter().copied().filter(|cell| !cell.is_empty()));
    let fits = |other: &&Row<'_>| other.width() == all.len() && !other.is_empty();
    let alike = below.iter().filter(fits).take(MOST_TITLE_ROWS);
    let alike = Vec::from_iter(alike.map(|other| Vec::from_iter(other.cells().map(bare))));
    let heads_figures = (0..all.len()).any(|column| {
        let count = |test: fn(&str) -> bool| alike.iter().filter(|row| test(row[column])).count();
        let has_digit = |cell: &str| cell.contains(|letter: char| letter.is_ascii_digit());
        // Most, since a record may be bad.
        let is_most = |count: usize| 2 * count > alike.len();
        (is_most(count(is_figure)) && !is_figure(all[column]))
            || (is_most(count(is_code)) && !has_digit(all[column]))
    });
    // Only pandas' index, and what a trailing delimiter leaves, have no name.
    let is_complete = cells.len() + 1 >= all.len() && cells.len() >= all.len().min(2);
    let usual = cells.iter().filter(|cell| is_usual_name(cell)).count();
    let are_words = cells.iter().all(|cell| is_word(cell));
    let are_names = are_words && cells.iter().all(|cell| is_like_name(cell));
    let is_range = cells.len() > 1 && (0..).zip(&cells).all(|(n, cell)| *cell == n.to_string());

    let is_header = match takes {
        _ if cells.is_empty() => return Verdict::Data,
        Cells::Numbers if is_range => all[0].is_empty(),
        Cells::Numbers => (are_words || usual > 0) && heads_figures && is_complete,
        Cells::Any => are_names && heads_figures && is_complete && all.len() > 1,
        _ => {
            let has_index = all[0].is_empty() && heads_figures;
            let is_usual = usual == cells.len() || (usual > 0 && heads_figures);
            are_names && (is_complete && is_usual || has_index)
        }
    };
    let is_unclear = match takes {
        // These are the names that pandas gives to an array's columns.
        Cells::Numbers => is_range && alike.iter().flatten().any(|cell| cell.contains('.')),
        Cells::Any => false,
        _ if all.len() > 1 => are_names && (usual > 0 || heads_figures),
        _ => {
            let is_long = |row: &Vec<&str>| row[0].split_whitespace().count() > 3;
            let is_short = all[0].split_whitespace().count() < 3;
            let last = all[0].rsplit(' ').next().unwrap_or_default();
            let is_titled = last.starts_with(char::is_uppercase) && is_usual_name(last);
            let stands_out = alike.len() > 4 && alike.iter().all(is_long);
            // pandas calls a column that has no name 0.
            all[0] == "0" || (are_names && is_short && (is_titled || stands_out))
        }
    };
    match (is_header, is_unclear) {
        (true, _) => Verdict::Header,
        (false, true) => Verdict::Unclear,
        (false, false) => Verdict::Data,
    }
}

pub fn is_figure(cell: &str) -> bool {
    is_number(&cell.trim().replacen(',', ".", 1))
}

/// Such as `A17`, which may be an id and is no prose.
pub fn is_code(cell: &str) -> bool {
    cell.contains(char::is_numeric) && !cell.contains(' ')
}

/// Neither numbers, nor what databases and spreadsheets write in place of one.
pub fn is_word(cell: &str) -> bool {
    let cell = cell.trim();
    let is_error = cell.starts_with('#') && cell.ends_with(['!', '?']);
    cell.contains(char::is_alphabetic)
        && !cell.split_whitespace().all(is_figure)
        && !is_error
        && !is_among(&cell.to_lowercase(), &[MISSING_VALUES])
}

/// Whether a row that was taken for a text could have been a header too.
pub fn is_like_names(row: &Row<'_>) -> bool {
    row.cells().map(bare).all(|cell| is_word(cell) && is_like_name(cell) && !cell.contains('.'))
}

fn is_like_name(cell: &str) -> bool {
    cell.len() <= 48 && cell.split_whitespace().count() <= 4 && !cell.contains(['!', '?', ','])
}

/// Such as `Text`, `review text` or `customer_id`.
fn is_usual_name(cell: &str) -> bool {
    let is_usual = |word: &str| is_among(word, &[USUAL_NAMES]);
    let name = cell.to_lowercase();
    let last = name.rsplit(['_', '-', '.', ' ']).next().unwrap_or_default();
    name.split(' ').all(is_usual)
        || (is_usual(last) && (last == "id" || !name.contains(' ')))
        || (cell.ends_with("Id") || cell.ends_with("ID")) && !name.contains(' ')
}

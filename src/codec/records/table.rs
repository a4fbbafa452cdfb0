//! A row of CSV as a record.

use berth_core::{
    bad_input,
    error::{Error, Place, Result},
};

use super::record::{Content, Id, Input, Record};
use crate::csv::{Columns, Row, Rows, Scope, is_code};

/// How many rows around a stray quote must be whole records.
const NEIGHBOURS: usize = 20;
const CUT_AT_LINES: &str = "SageMaker may have cut a quoted cell at its line break; give the job \
    SplitType=None, or use JSON Lines or berth transform";

/// `rest` holds the rows after it.
pub fn record(row: Row<'_>, rest: &Rows<'_>, columns: &Columns, scope: Scope) -> Result<Record> {
    let line = row.line;
    if columns.is_opaque {
        return Ok(Record::new(line, Ok(Input::Csv(row.into_owned()))));
    }
    let id = |&column: &usize| {
        // An open quote is in the last cell, which is then no id.
        let is_whole = !row.has_open_quote || column + 1 < row.width();
        let cell = row.cells().nth(column).filter(|_| is_whole).unwrap_or_default();
        Id::Text(cell.to_owned())
    };
    let mut ids = Vec::from_iter(columns.choice.ids.iter().map(id));
    let content = if columns.is_header(&row)? {
        ids = columns.choice.id_names.iter().cloned().map(Id::Text).collect();
        Content::Header
    } else if row.has_open_quote {
        Content::Bad(open_quote(line, rest, columns, scope)?)
    } else if !columns.fits(&row) {
        Content::Bad(misfit(&row, columns))
    } else if columns.takes.are_text() {
        let text = |cell: &str| if columns.is_padded { cell.trim() } else { cell }.to_owned();
        Content::Input(Input::Texts(columns.inputs_of(&row).into_iter().map(text).collect()))
    } else {
        Content::Input(Input::Csv(row.into_owned()))
    };
    Ok(Record { line, ids, content })
}

fn misfit(row: &Row<'_>, columns: &Columns) -> Error {
    let error = bad_input!("it has {} cells, and needs {}", row.width(), columns.width);
    if row.text.contains("\\\"") {
        error.advise(
            "a quote within quotes is doubled, as Spark does if its escape option is a quote",
        )
    } else if columns.takes.are_text() && row.width() > columns.width {
        error.advise("quote text that has commas, or set --input-columns")
    } else {
        error
    }
}

/// Any line of a long text could pass for a record, unless records have ids to show.
fn is_surely_record(row: &Row<'_>, columns: &Columns) -> bool {
    let is_id = |&column: &usize| is_code(row.cells().nth(column).unwrap_or_default().trim());
    columns.choice.ids.iter().any(is_id) && (row.has_open_quote || columns.fits(row))
}

/// The record's own error. It is the whole text's if the next lines may belong to the cell.
fn open_quote(line: usize, rest: &Rows<'_>, columns: &Columns, scope: Scope) -> Result<Error> {
    let error = bad_input!("a quote is not closed");
    let error = if scope == Scope::Piece { error.advise(CUT_AT_LINES) } else { error };
    let next = Vec::from_iter(rest.rest().take(NEIGHBOURS));
    let may_go_on = next.iter().any(|row| !is_surely_record(row, columns))
        || (next.is_empty() && scope == Scope::Piece);
    if !columns.takes.are_text() || !may_go_on {
        return Ok(error);
    }
    let advice = "the next lines may be its text or records, so --on-bad-record cannot mark it";
    Err(error.at(Place::Line(line)).advise(advice))
}

/// Refuses a piece of text that starts within a quoted cell, whose lines are no records.
pub fn check_start(rows: Rows<'_>, columns: &Columns) -> Result<()> {
    if !columns.takes.are_text() {
        return Ok(());
    }
    for row in rows {
        if is_surely_record(&row, columns) || columns.is_header(&row)? {
            break;
        }
        let is_odd = row.text.matches('"').count() % 2 == 1;
        if is_odd && !row.has_open_quote && row.cells().any(|cell| cell.ends_with('"')) {
            let error = bad_input!("a quote is closed that was never opened");
            return Err(error.at(Place::Line(row.line)).advise(CUT_AT_LINES));
        }
    }
    Ok(())
}
